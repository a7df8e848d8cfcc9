"""Attention and logits where fp32 runs out: large products that cancel, results that underflow, and odd scales."""

import math
from typing import Any

import torch

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance.builders import BF16, FP16, FP32
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases
from sieveops._conformance.promises import Builder
from sieveops._conformance.scenes import empty_cache
from sieveops._conformance.trial import Call, Trial
from sieveops._data.elements import E4M3
from sieveops.conformance import compare, oracle

attention, logits, picks = GROUPS = (Cases("sparse_attention"), Cases("indexer_logits"), Cases("indexer_topk"))
_LARGE, _SCALE = 30, 192**-0.5
# The most that fp8 tensor cores can lose: each of 4 steps truncates 32 products, the earlier sum and its result.
_PARALLEL_MARGIN = 4 * 34 * 2**-13
_QUERY_DTYPES = {"fp8_ds_mla": BF16, "bf16": BF16, "fp16": FP16, "fp32": FP32}


def _attention_over(t: Trial, format: str, q: torch.Tensor, keys: torch.Tensor) -> Call:
    count, dim = keys.shape
    cache, slots = empty_cache(t, format, count // 64 + 2, 64, dim), t.arange(count) + 64
    oracle.store(cache, keys, slots)
    arguments = {"indices": slots.expand(len(q), -1), "scale": _SCALE, "batch": None, "return_lse": True}
    q = q.to(_QUERY_DTYPES[format])
    return Call(ops.sparse_attention, q=q, cache=cache, value_dim=build.VALUE_DIMS[dim], **arguments)


def _cancelling_products(t: Trial, format: str, heads: int, k: int, aligned: bool) -> Call:
    """The halves of the latent cancel exactly, and the rope leaves ordinary scores.

    With `aligned` signs the running sum climbs to half of all the products' size before it falls.
    """
    keys, q = t.normal(k, 576) * _LARGE, t.normal(2, heads, 576) * _LARGE
    if aligned:
        keys[:, :256], q[..., :256] = keys[:, :256].abs(), q[..., :256].abs()
    keys[:, 256:512], q[..., 256:512] = keys[:, :256], -q[..., :256]
    q[..., 512:] *= 3 / _LARGE**2
    return _attention_over(t, format, q, keys)


def _large_scores(t: Trial, format: str, heads: int) -> Call:
    """Scores in the thousands, of which each row's two best nearly tie."""
    keys = t.normal(512, 576) * _LARGE
    keys[256:, :512] = keys[:256, :512].flip(1)
    q = t.normal(2, heads, 576) * _LARGE
    q[..., 256:512], q[..., 512:] = q[..., :256].flip(2), q[..., 512:] / _LARGE**2
    return _attention_over(t, format, q, keys)


def _subnormal_weights(t: Trial, format: str, gap: float, dim: int) -> Call:
    """The best key has no value, so the output comes from weights that q's type can barely hold."""
    keys, q = t.normal(512, dim) * _LARGE, t.full(0, 2, 16, dim)
    keys[0], keys[1:, -1], q[..., -1] = 0, -gap - 3 * t.uniform(511), 1 / _SCALE
    return _attention_over(t, format, q, keys)


def _subnormal_outputs(t: Trial, format: str, magnitude: float, dim: int) -> Call:
    return _attention_over(t, format, t.normal(2, 16, dim), t.normal(128, dim) * magnitude)


def _heavy_sink(t: Trial, heads: int, dim: int) -> Call:
    """From head to head the sink takes the output from fp32's normal range to nothing."""
    call = _attention_over(t, "bf16", t.normal(2, heads, dim) / _LARGE, t.normal(128, dim) * _LARGE)
    return call.but(sink=torch.linspace(85, 115, heads, device=t.home))


def _odd_scale(t: Trial, scale: float, **params: Any) -> Call:
    """Kernels that mask a score with -inf before they scale it get NaN or +inf."""
    return build.sparse_attention(t, pattern="holes", sink=True, **params).but(scale=scale)


for format in _QUERY_DTYPES:
    for heads in (16, 128):
        size = QUICK if format in ("fp8_ds_mla", "bf16") else FULL
        for signs in ("random", "aligned"):
            name = f"precision/cancelling/{signs}/{format}/h{heads}"
            attention.add(
                name, size, _cancelling_products, format=format, heads=heads, k=512, aligned=signs != "random"
            )
        attention.add(f"precision/large_scores/{format}/h{heads}", size, _large_scores, format=format, heads=heads)
for group, dim in (("precision", 576), ("narrow/precision", 160), ("wide/precision", 1088)):
    for format, gap, magnitude in (("fp16", 15, 1e-7), ("bf16", 86, 1e-38)):
        params: dict[str, Any] = {"format": format, "dim": dim}
        attention.add(f"{group}/subnormal_weights/{format}", QUICK, _subnormal_weights, gap=gap, **params)
        attention.add(f"{group}/subnormal_outputs/{format}", QUICK, _subnormal_outputs, magnitude=magnitude, **params)
    for heads in (16, 128):
        attention.add(f"{group}/heavy_sink/h{heads}", QUICK, _heavy_sink, heads=heads, dim=dim)
for name, scale in (("negative", -0.08), ("zero", 0.0), ("below_fp32", 1e-50)):
    attention.add(f"scale/{name}", SMALL if scale < 0 else QUICK, _odd_scale, scale=scale)
    attention.add(f"scale/{name}/bf16", QUICK, _odd_scale, scale=scale, format="bf16", heads=64, returns="lse,max")


@logits.define("precision/cancelling", QUICK)
def _cancelling_logits(t: Trial) -> Call:
    """Pairs of heads are the same and weigh opposite, so that every logit is nothing but rounding."""
    call = build.indexer_logits(t)
    q, weights = call["q"].view(torch.uint8), call["weights"] * _LARGE
    q[:, 32:], weights[:, 32:] = q[:, :32], -weights[:, :32]
    return call.but(weights=weights)


def _parallel(t: Trial, format: str) -> None:
    """Every head is the row's first key. With all its products positive, a sum that is truncated falls furthest."""
    call = build.indexer_logits(t, format=format, lengths=(40,) * 16, heads=4)
    cache, batch, q = call["cache"], call["batch"], call["q"]
    keys = oracle.gather(cache, oracle.to_slots(t.integers(0, 1, len(q), 1), batch, cache))
    q = (keys * (127 / keys.abs().amax(2, keepdim=True))).expand_as(q).to(q.dtype).contiguous()
    call = call.but(q=q, weights=call["weights"].abs())
    want = oracle.indexer_logits(q, call["weights"], cache, batch)
    is_parallel = t.arange(want.values.shape[1]) == 0
    share = torch.where(is_parallel, _PARALLEL_MARGIN / compare.LOGIT_MARGIN if q.dtype == E4M3 else 1.0, 1.0)
    compare.logits(t.run(call), want._replace(magnitudes=want.magnitudes * share))


for format in ("fp8_index", "bf16"):
    logits.add(f"precision/parallel/{format}", QUICK, _parallel, format=format)


def _underflowing(t: Trial, builder: Builder, **params: Any) -> Call:
    call = builder(t, **params)
    return call.but(weights=call["weights"] * math.ldexp(1, -140))


logits.add("precision/underflow", QUICK, _underflowing, builder=build.indexer_logits)
picks.add("precision/underflow", QUICK, _underflowing, builder=build.indexer_topk, lengths=(3000, 700), k=512)
