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


class Projections(NamedTuple):
    """What a layer's matrices give: every token's cache row and index key, and the last token's queries."""

    rows: Tensor
    index_keys: Tensor
    q: Tensor
    index_q: Tensor
    weights: Tensor


def project(layer: Any, hidden: Tensor) -> Projections:
    indexer, query_latent = layer.indexer, so.transform(layer.q_a_proj(hidden[-1:]), norm=rms_norm(layer.q_a_layernorm))
    return Projections(
        rows=layer.kv_a_proj_with_mqa(hidden),
        index_keys=indexer.wk(hidden),
        q=layer.q_b_proj(query_latent).view(1, layer.num_heads, -1),
        index_q=indexer.wq_b(query_latent).view(1, indexer.n_heads, -1),
        weights=indexer.weights_proj(hidden[-1:]),
    )


def rms_norm(module: Any) -> so.Norm:
    return so.Norm(module.weight, eps=module.variance_epsilon)


@torch.no_grad()
def decode(context: int, small: bool, device: str) -> Outcome:
    torch.manual_seed(0)
    config = DeepseekV32Config(num_hidden_layers=1, vocab_size=8, intermediate_size=8, **(SMALL if small else {}))
    with torch.device(device):
        model = DeepseekV32Model(config).to(torch.bfloat16).eval()
        embeddings = torch.randn(1, context, config.hidden_size, dtype=torch.bfloat16)
    layer, backends = model.layers[0].self_attn, {}
    projected = project(layer, model.layers[0].input_layernorm(embeddings)[0])
    to_keys, to_values = layer.kv_b_proj.weight.view(layer.num_heads, -1, 512).split(128, 1)

    # Attention turns the last 64 channels in adjacent pairs, and the indexer the first 64 in halves.
    positions = torch.arange(context, device=device)
    cos, sin = model.rotary_emb(embeddings.float(), positions[None])
    angles = torch.cat((cos[0, :, :32], sin[0, :, :32]), 1)

    def index_steps(positions: Tensor) -> dict[str, Any]:
        return {"rotary": so.Rotary(angles, positions, offset=0, interleaved=False), "hadamard": True}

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
    slots, k_norm = run(so.to_slots, positions[None], batch, cache)[0], layer.indexer.k_norm
    row_norm = rms_norm(layer.kv_a_layernorm)
    key_norm = so.Norm(k_norm.weight, k_norm.bias, eps=k_norm.eps, center=True)
    run(so.store, cache, projected.rows, slots, norm=row_norm, rotary=so.Rotary(angles, positions))
    run(so.store, index_cache, projected.index_keys, slots, norm=key_norm, **index_steps(positions))

    # The decode step.
    scale, last = (config.index_head_dim * config.index_n_heads) ** -0.5, positions[-1:]
    index_q, weights = run(so.quantize_query, projected.index_q, projected.weights, scale=scale, **index_steps(last))
    scoring = (index_q, weights, index_cache, batch)
    picks = run(so.indexer_topk, *scoring, config.index_topk)
    q = torch.einsum("thd,hdc->thc", projected.q[..., :128], to_keys).contiguous()  # absorbed: it scores latents
    q_rope = run(so.transform, projected.q[..., 128:], rotary=so.Rotary(angles, last))
    attention = {"q": q, "cache": cache, "scale": layer.scaling, "batch": batch, "q_rope": q_rope}
    mixed = run(so.sparse_attention, indices=picks, **attention)

    # Both checks raise if a result is outside the library's bounds.
    compare.verify(so.indexer_topk, picks, *scoring, config.index_topk)
    oracle_error = compare.verify(so.sparse_attention, mixed, indices=picks, **attention)

    stock_picks, stock_out = run_stock(model, embeddings)
    mixed = so.sparse_attention(indices=stock_picks, **attention)
    out = layer.o_proj(torch.einsum("thc,hdc->thd", mixed, to_values).flatten(1))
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
