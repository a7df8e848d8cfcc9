"""Each kind of step through SGLang's own classes, against float64 on the bytes that SGLang stored."""

import os
from operator import attrgetter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnMultiStepBackend
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins

import sieveops as so
from sieveops.conformance import compare, oracle
from tests.integrations.sglang.layer import DEVICE, DRAFTS, PAGE, Layer
from tests.integrations.sglang.models import small_config

ON_A_GPU = DEVICE == "cuda"
# A GPU runs the published shapes, and with them the tuned kernels.
K, CONTEXT = (2048, 8192) if ON_A_GPU else (32, 256)
HEADS = {"deepseek_v32": 128, "glm_moe_dsa": 8} if ON_A_GPU else {"deepseek_v32": 4, "glm_moe_dsa": 2}
LENGTHS = (3 * K + 5, 9, 2 * K - 1, K)  # of each request, before the step under test
MOST_CHECKED_ROWS = 24
CONFIGURATIONS = {
    "v3.2-fp8": ("deepseek_v32", {"kv_cache_dtype": "fp8_e4m3"}, {}),
    "v3.2-bf16": ("deepseek_v32", {"kv_cache_dtype": "bfloat16"}, {}),
    "glm-bf16": ("glm_moe_dsa", {"kv_cache_dtype": "bfloat16"}, {}),
    "glm-fp8-positions": ("glm_moe_dsa", {"kv_cache_dtype": "fp8_e4m3"}, {"SGLANG_DSA_FUSE_TOPK": "0"}),
}


@pytest.fixture(scope="module", params=CONFIGURATIONS)
def layer(request, tmp_path_factory):
    kind, arguments, variables = CONFIGURATIONS[request.param]
    folder, heads = tmp_path_factory.mktemp(kind), HEADS[kind]
    shapes = {"num_attention_heads": heads, "num_key_value_heads": heads, "max_position_embeddings": CONTEXT}
    small_config(kind, index_topk=K, **shapes).save_pretrained(folder)
    # SGLang's dense prefill of short prompts is compiled code.
    variables = {"SIEVEOPS_SGLANG": "1", "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0", **variables}
    with mock.patch.dict(os.environ, variables), torch.no_grad():
        load_plugins()
        torch.manual_seed(0)
        layer = Layer(folder, CONTEXT, **arguments)
        for each, length in enumerate(LENGTHS):
            run(layer, layer.step(ForwardMode.EXTEND, {each: range(length)}))
        yield layer


def run(layer, step):
    layer.backend.init_forward_metadata(step.batch)
    return layer.forward(step)


def index_keys(layer, slots):
    pages = layer.pool.get_index_k_with_scale_buffer(0)
    values = pages[:, : PAGE * 128].reshape(-1, 128)[slots].view(torch.float8_e4m3fn)
    return values.double() * pages[:, PAGE * 128 :].reshape(-1, 4)[slots].view(torch.float32)


def check(layer, step, picks, out):
    live, stored = len(step.rows), layer.pool.kv_buffer[0]
    cache = so.PagedCache("bf16" if stored.dtype == torch.bfloat16 else "fp8_ds_mla", stored)
    assert picks.shape == (len(step.q), K) and (picks[live:] == -1).all() and (out[live:] == 0).all()
    for row in torch.linspace(0, live - 1, min(live, MOST_CHECKED_ROWS)).round().long().tolist():
        request, position = step.rows[row]
        slots, count = layer.slots[request, : position + 1].long(), min(position + 1, K)
        newest = oracle.gather(cache, slots[-1:]).double()
        torch.testing.assert_close(newest, step.kv[row].double(), atol=1e-3, rtol=0.07)
        chosen = picks[row, :count].long() if layer.backend.use_fused_topk else slots[picks[row, :count].long()]
        is_picked = torch.isin(slots, chosen)
        assert is_picked.sum() == count and (picks[row, count:] == -1).all()
        if position >= K:
            q, weights = (each[row].double() for each in layer.index_queries)
            keys = index_keys(layer, slots)
            scores, margin = (weights * (q @ keys.T).relu()).sum(0), (weights.abs() * (q.abs() @ keys.abs().T)).sum(0)
            assert scores[is_picked].min() > scores[~is_picked].max() - 1e-3 * margin.max()
            assert scores[is_picked].min() > scores[~is_picked].min()
        q, scale = step.q[row, None], layer.attention.scaling
        compare.attention(out[row, None], oracle.sparse_attention(q, cache, chosen[None], scale, batch=None))


def following(counts):
    """The next so many positions of each request."""
    return {each: range(LENGTHS[each], LENGTHS[each] + count) for each, count in counts.items()}


STEPS = {
    "prefill": (ForwardMode.EXTEND, {2: range(LENGTHS[2]), 1: range(LENGTHS[1])}),
    "prefill-within-k": (ForwardMode.EXTEND, {3: range(K), 1: range(4, 9)}),
    "prefill-after-a-prefix": (ForwardMode.EXTEND, following({0: 70, 3: 2})),
    "mixed": (ForwardMode.MIXED, following({2: 40, 0: 1, 1: 1, 3: 1})),
    "decode": (ForwardMode.DECODE, following({3: 1, 0: 1, 1: 1})),
    "verify": (ForwardMode.TARGET_VERIFY, following(dict.fromkeys((2, 1, 0), DRAFTS))),
    "draft-extend": (ForwardMode.DRAFT_EXTEND_V2, following(dict.fromkeys((0, 3), DRAFTS))),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step(layer, name):
    step = layer.step(*STEPS[name])
    check(layer, step, *run(layer, step))


@pytest.mark.parametrize("name", ["prefill", "decode", "verify"])
def test_rows_that_pad_a_step_pick_nothing(layer, name):
    step = layer.step(*STEPS[name], padding=3)
    check(layer, step, *run(layer, step))


def test_a_prefill_graph_s_buffer_is_filled(layer):
    step = layer.step(*STEPS["mixed"])
    picks, _ = run(layer, step)
    buffer, metadata = picks.new_full((len(picks) + 5, K), -1), layer.backend.get_indexer_metadata(0, step.batch)
    with forward_context(ForwardContext(attn_backend=layer.backend)):
        layer.indexer._get_topk_ragged(step.batch, 0, *layer.index_queries, metadata, buffer, x=step.x)
    assert buffer[:-5].equal(picks) and (buffer[-5:] == -1).all()


def test_dense_prefill_stays_with_sglang(layer, monkeypatch):
    step, dense = layer.step(*STEPS["prefill-within-k"]), SimpleNamespace(**vars(layer.attention))
    layer.backend.init_forward_metadata(step.batch)
    monkeypatch.setattr(layer.backend, "use_mha", True)
    monkeypatch.setattr(layer.backend, "_forward_standard_mha", lambda q, **_: q)
    dense.tp_k_head_num = layer.heads
    assert layer.backend.forward(step.q, step.q, step.q, dense, step.batch, False) is step.q


GRAPHS = {
    "decode": (ForwardMode.DECODE, 1),
    "verify": (ForwardMode.TARGET_VERIFY, DRAFTS),
    "draft-extend": (ForwardMode.DRAFT_EXTEND_V2, DRAFTS),
    "draft-decode": (ForwardMode.DECODE, 1),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_follows_its_metadata(layer, monkeypatch, name):
    """It is captured on short rows and replayed on others. Without a GPU, only the metadata is a graph's."""
    (mode, rows_each), planner = GRAPHS[name], layer.backend
    if name == "decode":
        monkeypatch.setattr(planner, "speculative_num_draft_tokens", None)  # which drops the table of slots
    if name == "draft-decode":
        planner = DeepseekSparseAttnMultiStepBackend(layer.runner, topk=1, speculative_num_steps=DRAFTS)
        monkeypatch.setattr(layer, "backend", planner.attn_backends[-1])
    planner.init_cuda_graph_state(2, 2 * rows_each)
    fixed = layer.step(mode, dict.fromkeys((1, 3), range(1, 1 + rows_each)))
    planner.init_forward_metadata_out_graph(fixed.batch, in_capture=True)
    results = layer.forward(fixed)
    if ON_A_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = layer.forward(fixed)
    for requests in ((0, 1), (3, 2)):
        step = layer.step(mode, following(dict.fromkeys(requests, rows_each)))
        for field in map(attrgetter, ("x", "q_lora", "q", "kv", "batch.positions", "batch.out_cache_loc")):
            field(fixed).copy_(field(step))
        planner.init_forward_metadata_out_graph(step.batch)
        if ON_A_GPU:
            graph.replay()
        check(layer, step, *(results if ON_A_GPU else layer.forward(fixed)))
