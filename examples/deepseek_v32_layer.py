"""Decodes one token through a DeepSeek V3.2 attention layer on fp8 caches, and compares with Hugging Face's layer.

    python examples/deepseek_v32_layer.py [--context N] [--small]

The layer has seeded random weights. On a GPU it has the published dimensions; --small, the default on a CPU, keeps
the cache rows' widths and shrinks the rest. This is what an engine does with the ops. To run a whole Hugging Face
model on them, call `sieveops.integrations.transformers.enable(model)` instead.
"""

import argparse
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DeepseekV32Config, DeepseekV32Model, DynamicCache
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb, apply_rotary_pos_emb_interleave

import sieveops as so
from sieveops.conformance import compare

PAGE_SIZE = 64
SMALL = {"hidden_size": 512, "q_lora_rank": 256, "num_attention_heads": 8, "num_key_value_heads": 8, "index_topk": 256}


class Outcome(NamedTuple):
    backends: dict[str, str | None]
    oracle_error: float  # of attention, against float64 on the stored values
    shared_picks: float  # the share of our picks that are the layer's own
    output_error: float  # relative L2 of our output given the layer's picks, against the layer's


def run_stock(model: Any, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """The stock layer's picks and output for the last token. It prefills in pieces, as its scores are large."""
    layer, seen = model.layers[0].self_attn, {}
    layer.indexer.register_forward_hook(lambda module, args, picks: seen.update(picks=picks))
    layer.register_forward_hook(lambda module, args, results: seen.update(out=results[0]))
    cache = DynamicCache(config=model.config)
    for piece in (*embeddings[:, :-1].split(256, 1), embeddings[:, -1:]):
        model(None, None, None, cache, piece)  # by position, since the cache argument's name depends on the release
    return seen["picks"][0], seen["out"][0]


def project(model: Any, embeddings: Tensor) -> dict[str, Tensor]:
    """Every token's latent and index key, and the last token's queries, from the layer's own weights."""
    layer = model.layers[0].self_attn
    indexer, hidden = layer.indexer, model.layers[0].input_layernorm(embeddings)[0]
    cos, sin = (each[0] for each in model.rotary_emb(hidden, torch.arange(len(hidden), device=hidden.device)[None]))

    def rotate(apply: Any, vectors: Tensor) -> Tensor:
        """`vectors [tokens, heads, 64]` belong to the last tokens."""
        return apply(vectors, vectors, cos[-len(vectors) :], sin[-len(vectors) :], unsqueeze_dim=1)[0]

    def rotate_index(vectors: Tensor) -> Tensor:
        return torch.cat((rotate(apply_rotary_pos_emb, vectors[..., :64]), vectors[..., 64:]), -1)

    latent, rope = layer.kv_a_proj_with_mqa(hidden).split((512, 64), -1)
    residual = layer.q_a_layernorm(layer.q_a_proj(hidden[-1:]))
    q, q_rope = layer.q_b_proj(residual).view(1, layer.num_heads, -1).split((128, 64), -1)
    to_keys, to_values = layer.kv_b_proj.weight.view(layer.num_heads, -1, 512).split(128, 1)
    return {
        "latent": layer.kv_a_layernorm(latent),
        "rope": rotate(apply_rotary_pos_emb_interleave, rope[:, None])[:, 0],
        "index_keys": rotate_index(indexer.k_norm(indexer.wk(hidden))[:, None])[:, 0],
        "index_q": rotate_index(indexer.wq_b(residual).view(1, indexer.n_heads, -1)),
        "weights": indexer.weights_proj(hidden[-1:]),
        "q": torch.einsum("thd,hdc->thc", q, to_keys).contiguous(),  # absorbed: it scores latents, not keys
        "q_rope": rotate(apply_rotary_pos_emb_interleave, q_rope),
        "to_values": to_values,
    }


@torch.no_grad()
def decode(context: int, small: bool, device: str) -> Outcome:
    torch.manual_seed(0)
    config = DeepseekV32Config(num_hidden_layers=1, vocab_size=8, intermediate_size=8, **(SMALL if small else {}))
    with torch.device(device):
        model = DeepseekV32Model(config).to(torch.bfloat16).eval()
        embeddings = torch.randn(1, context, config.hidden_size, dtype=torch.bfloat16)
    layer, tensors, backends = model.layers[0].self_attn, project(model, embeddings), {}

    def run(op: Any, *args: Any, **kwargs: Any) -> Any:
        label = f"store {args[0].format}" if op is so.store else op.__name__
        backends[label] = so.explain(op, *args, **kwargs).backend
        return op(*args, **kwargs)

    # One request, in shuffled pages.
    pages = -(-context // PAGE_SIZE)
    cache = so.PagedCache.zeros("fp8_ds_mla", pages, PAGE_SIZE, device=device)
    index_cache = so.PagedCache.zeros("fp8_index", pages, PAGE_SIZE, device=device)
    table = torch.randperm(pages, dtype=torch.int32, device=device)[None]
    batch = so.Batch.causal(torch.tensor([context], dtype=torch.int32, device=device), table)
    slots = run(so.to_slots, torch.arange(context, device=device)[None], batch, cache)[0]
    run(so.store, cache, tensors["latent"], slots, rope=tensors["rope"])
    run(so.store, index_cache, tensors["index_keys"], slots)

    # The decode step.
    scale = (config.index_head_dim * config.index_n_heads) ** -0.5
    scoring = (*run(so.quantize_query, tensors["index_q"], tensors["weights"], scale=scale), index_cache, batch)
    picks = run(so.indexer_topk, *scoring, config.index_topk)
    attention = {"q": tensors["q"], "cache": cache, "scale": layer.scaling, "batch": batch, "q_rope": tensors["q_rope"]}
    mixed = run(so.sparse_attention, indices=picks, **attention)

    # Both checks raise if a result is outside the library's bounds.
    compare.verify(so.indexer_topk, picks, *scoring, config.index_topk)
    oracle_error = compare.verify(so.sparse_attention, mixed, indices=picks, **attention)

    stock_picks, stock_out = run_stock(model, embeddings)
    mixed = so.sparse_attention(indices=stock_picks, **attention)
    out = layer.o_proj(torch.einsum("thc,hdc->thd", mixed, tensors["to_values"]).flatten(1))
    shared = torch.isin(picks[picks >= 0], stock_picks).float().mean()
    return Outcome(backends, oracle_error, float(shared), float((out - stock_out).norm() / stock_out.norm()))


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=8192 if device == "cuda" else 1024, help="tokens")
    parser.add_argument("--small", action="store_true", default=device == "cpu", help="fewer heads and picks")
    args = parser.parse_args()
    if args.context < 2:
        parser.error(f"--context must be at least 2, got {args.context}")

    outcome = decode(args.context, args.small, device)
    print(f"{'A small' if args.small else 'One full-size'} DeepSeek V3.2 layer, {args.context} tokens, on {device}")
    for op, backend in outcome.backends.items():
        print(f"  {op:17} {backend}")
    print(f"attention against the float64 oracle:  {outcome.oracle_error:.1e} relative error")
    print(f"picks that are the layer's own:        {outcome.shared_picks:.1%} (at least 95% expected)")
    print(f"output error, given the layer's picks: {outcome.output_error:.1%} (at most 4% expected)")
    return int(outcome.shared_picks < 0.95 or outcome.output_error > 0.04)


if __name__ == "__main__":
    sys.exit(main())
