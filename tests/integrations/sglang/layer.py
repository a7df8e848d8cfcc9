"""One layer of SGLang's real indexer, attention backend and pools, fed as its scheduler and graph runner feed them."""

from types import SimpleNamespace

import torch
from sglang.srt.arg_groups.overrides import model_config_of
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv_cache_configurator import calculate_mla_kv_cache_dim
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import SpawnRanks, get_context, publish
from sglang.srt.server_args import ServerArgs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REQUESTS, PAGE, DRAFTS = 4, 64, 3


def make_runner(folder, context, **arguments):
    """What a backend reads of the model's runner. Each request's pages are scattered over the pool."""
    server_args = ServerArgs(model_path=str(folder), device=DEVICE, attention_backend="dsa", **arguments)
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    get_context().override("tests", speculative_num_draft_tokens=DRAFTS)
    model, pages = model_config_of(server_args), REQUESTS * context // PAGE
    dtype = torch.float8_e4m3fn if arguments["kv_cache_dtype"] == "fp8_e4m3" else torch.bfloat16
    width = calculate_mla_kv_cache_dim(model_config=model, kv_cache_dtype=dtype)
    tables = ReqToTokenPool(size=REQUESTS, row_width=context, device=DEVICE, enable_memory_saver=False)
    slots = (1 + torch.randperm(pages))[:, None] * PAGE + torch.arange(PAGE)
    tables.req_to_token[-REQUESTS:] = slots.view(REQUESTS, context)
    runner = SimpleNamespace(
        **{"server_args": server_args, "model_config": model, "device": DEVICE, "page_size": PAGE},
        **{"is_draft_worker": False, "hisparse_coordinator": None, "max_running_requests": REQUESTS},
        kv_cache_dtype=dtype,
        req_to_token_pool=tables,
        token_to_kv_pool=DSATokenToKVPool(pages * PAGE, PAGE, 512, dtype, 64, 1, DEVICE, 128, False, width),
        token_to_kv_pool_allocator=SimpleNamespace(
            page_size=PAGE, hands_out_virtual_ids=False, state_id_spaces=dict, request_id_spaces=dict
        ),
    )
    ModelRunner.init_runner_ids(runner)
    return runner


class Layer:
    def __init__(self, folder, context, **arguments):
        self.runner = make_runner(folder, context, **arguments)
        self.pool, self.slots = self.runner.token_to_kv_pool, self.runner.req_to_token_pool.req_to_token[-REQUESTS:]
        self.backend, config = ATTENTION_BACKENDS["dsa"](self.runner), self.runner.model_config.hf_config
        self.heads, self.k = config.num_attention_heads, config.index_topk
        self.attention = RadixAttention(self.heads, 576, 192**-0.5, 1, 0, v_head_dim=512)
        neox = not getattr(config, "indexer_rope_interleave", False)
        with torch.device(DEVICE):
            sizes = (256, config.index_n_heads, 128, 64, self.k, 128, context)
            self.indexer = Indexer(*sizes, 10000, 0, "ue8m0", is_neox_style=neox, config=config)
        for projection in (self.indexer.wq_b, self.indexer.wk, self.indexer.weights_proj):
            projection.weight.data = torch.randn(projection.weight.shape, device=DEVICE).bfloat16() / 16
        for name in ("_get_topk_paged", "_get_topk_ragged"):
            setattr(self.indexer, name, self._noting_queries(getattr(self.indexer, name)))

    def _noting_queries(self, pick):
        def noting(batch, layer_id, q, weights, *args, **kwargs):
            self.index_queries = q, weights
            return pick(batch, layer_id, q, weights, *args, **kwargs)

        return noting

    def step(self, mode, spans, padding=0):
        """A batch and its inputs. `spans` maps each request to its new positions, and padding rows write slot 0."""
        rows = [(request, position) for request, span in spans.items() for position in span]
        requests, positions = torch.tensor(rows, device=DEVICE).T
        lengths = torch.tensor([span.start if mode.is_target_verify() else span.stop for span in spans.values()])
        first_request = len(self.runner.req_to_token_pool.req_to_token) - REQUESTS
        batch = ForwardBatch(
            forward_mode=mode,
            batch_size=len(spans),
            input_ids=positions.new_zeros(len(rows) + padding),
            req_pool_indices=torch.tensor(list(spans), device=DEVICE) + first_request,
            seq_lens=lengths.to(DEVICE),
            seq_lens_cpu=lengths,
            seq_lens_sum=int(lengths.sum()),
            out_cache_loc=torch.nn.functional.pad(self.slots[requests, positions].long(), (0, padding)),
            positions=torch.nn.functional.pad(positions, (0, padding)),
        )
        self.runner.runner_ids.bind_own_plan(batch)
        if not mode.is_decode():
            batch.extend_prefix_lens_cpu = [span.start for span in spans.values()]
            batch.extend_seq_lens_cpu, batch.extend_num_tokens = [len(span) for span in spans.values()], len(rows)
            batch.extend_seq_lens = torch.tensor(batch.extend_seq_lens_cpu, dtype=torch.int32, device=DEVICE)
        shapes = {"x": (256,), "q_lora": (128,), "q": (self.heads, 576), "kv": (1, 576)}
        inputs = {name: torch.randn(len(rows) + padding, *shape, device=DEVICE) for name, shape in shapes.items()}
        return SimpleNamespace(batch=batch, rows=rows, **{name: each.bfloat16() for name, each in inputs.items()})

    def forward(self, step):
        """The picks and the output, under the metadata that the backend now has."""
        self.index_queries, batch, (latent, rope) = None, step.batch, step.kv.split([512, 64], -1)
        # The model's absorbed queries come out of a batched product, with the heads outermost.
        q = step.q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
        with forward_context(ForwardContext(attn_backend=self.backend)):
            picks = self.indexer.forward_cuda(step.x, step.q_lora, batch.positions, batch, 0)
            extras = {"q_rope": step.q[..., 512:], "k_rope": rope, "topk_indices": picks}
            return picks, self.attention(q, latent, latent, batch, **extras).view(-1, self.heads, 512)
