"""The training ops. Keys that no row picks hold NaN, and so do the gradients of scores that are ignored."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sieveops._conformance import promises
from sieveops._conformance.builders import BF16, FLOATS
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import garbage
from sieveops._conformance.trial import Call, Trial, same_results
from sieveops._data.cache import PagedCache
from sieveops._data.elements import ELEMENT_OF_DTYPE
from sieveops._ops.attention_target import attention_target
from sieveops._ops.indexer_scores import indexer_scores
from sieveops._ops.indexer_scores_backward import indexer_scores_backward
from sieveops._ops.sparse_attention_backward import sparse_attention_backward
from sieveops.conformance import oracle

attention, targets, scores, indexer = GROUPS = tuple(
    map(Cases, ("sparse_attention_backward", "attention_target", "indexer_scores", "indexer_scores_backward"))
)


def _indices(t: Trial, rows: int, k: int, num_keys: int, pattern: str) -> Tensor:
    indices = t.integers(0, max(num_keys, 1), rows, k) * (pattern != "key_0")
    if pattern == "late":
        indices[:, : k * 7 // 8] = -1
    if pattern == "empty_rows":
        indices[::2] = -1
    return garbage(t, indices, 0.15, num_keys)


def _picked(
    t: Trial,
    rows: int = 3,
    heads: int = 5,
    dim: int = 72,
    k: int = 70,
    num_keys: int = 90,
    dtype: torch.dtype = BF16,
    pattern: str = "random",
    counts: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    indices, limits = _indices(t, rows, k, num_keys, pattern), t.integers(-2, k + 3, rows) if counts else None
    used = indices if limits is None else indices.where(t.arange(k) < limits[:, None], -1)
    keys = t.normal(num_keys, dim).where(torch.isin(t.arange(num_keys), used)[:, None], math.nan)
    return t.normal(rows, heads, dim).to(dtype), keys.to(dtype), indices, limits


def attention_backward(
    t: Trial,
    *,
    spread: float = 2.0,
    value_dim: int | None = None,
    sink: bool = False,
    grad_lse: bool = False,
    deterministic: bool = False,
    **params: Any,
) -> Call:
    q, kv, indices, counts = _picked(t, **params)
    (rows, heads, dim), sinks = q.shape, None
    if sink:
        sinks = (t.normal(heads) * 3 + 3).where(t.arange(heads) % 4 < 2, t.among([math.inf, -math.inf], heads))
    given: dict[str, Any] = {"q": q, "indices": indices, "scale": spread * dim**-0.5, "counts": counts, "sink": sinks}
    forward = oracle.sparse_attention(
        cache=PagedCache(ELEMENT_OF_DTYPE[q.dtype].name, kv), batch=None, value_dim=value_dim, **given
    )
    return Call(
        sparse_attention_backward,
        **given,
        kv=kv,
        output=forward.out.to(q.dtype),
        lse=forward.lse.float(),
        grad_output=t.normal(*forward.out.shape).to(q.dtype),
        grad_lse=t.normal(rows, heads) if grad_lse else None,
        deterministic=deterministic,
    )


def target(t: Trial, **params: Any) -> Call:
    call = attention_backward(t, **params)
    return Call(attention_target, **{name: call[name] for name in ("q", "kv", "indices", "scale", "lse")})


def scoring(t: Trial, **params: Any) -> Call:
    q, keys, indices, _ = _picked(t, **params)
    return Call(indexer_scores, q=q, weights=t.normal(*q.shape[:2]) + 0.3, keys=keys, indices=indices)


def scoring_backward(t: Trial, *, deterministic: bool = False, **params: Any) -> Call:
    call = scoring(t, **params)
    indices = call["indices"]
    grads = t.normal(*indices.shape).where((indices >= 0) & (indices < len(call["keys"])), math.nan)
    return Call(indexer_scores_backward, **call.arguments, grad_scores=grads, deterministic=deterministic)


def _same_bits_each_time(t: Trial, builder: Callable[..., Call]) -> None:
    call = builder(t, rows=300, k=512, num_keys=600, deterministic=True)
    first, placed = t.check(call), t.place(call)
    for _ in range(100):
        same_results(t.launch(placed), first, "of another run")


_MLA: dict[str, Any] = {"heads": 64, "dim": 576}
_INDEXER: dict[str, Any] = {"heads": 64, "dim": 128}
_BUILDERS: tuple[tuple[Cases, Callable[..., Call], dict[str, Any], dict[str, Any]], ...] = (
    (attention, attention_backward, _MLA, {"deterministic": True}),
    (targets, target, _MLA, {}),
    (scores, scoring, _INDEXER, {}),
    (indexer, scoring_backward, _INDEXER, {"deterministic": True}),
)
for cases, builder, model, fixed_order in _BUILDERS:
    for dtype in FLOATS:
        cases.add(label(dtype), SMALL if dtype == BF16 else QUICK, builder, dtype=dtype)
    for empty in ("rows", "k", "num_keys"):
        cases.add(f"{empty}/0", SMALL, partial(builder, **{empty: 0}))
    cases.add("empty_rows", QUICK, builder, pattern="empty_rows")
    cases.add("late_columns", QUICK, builder, pattern="late", k=1024, num_keys=256)
    cases.add("every_pick_is_key_0", QUICK, builder, pattern="key_0", rows=40, k=200)
    cases.add("odd_shape", QUICK, builder, heads=67, dim=37, k=133)
    cases.add("model", FULL, builder, gpus=1, rows=700, k=2048, num_keys=8000, **model)
    in_order = partial(builder, **fixed_order)
    promises.add_promises(
        cases,
        tiny=partial(in_order, counts=True, sink=True, grad_lse=True) if cases is attention else in_order,
        serving={"": partial(in_order, rows=4, k=200, num_keys=500, **model)},
        largest=partial(builder, rows=promises.MOST_ROWS, **model),
    )
    if fixed_order:
        cases.add("deterministic/100_runs", FULL, _same_bits_each_time, gpus=1, builder=partial(builder, **model))

targets.add("many_tiles/h64", QUICK, target, heads=64, dim=576, k=1100, num_keys=300)
targets.add("many_tiles/h99", QUICK, target, heads=99, dim=512, k=700, num_keys=300)
targets.add("scores_near_100", QUICK, target, spread=40)
scores.add("many_tiles", QUICK, scoring, heads=33, dim=128, k=700, num_keys=300)
indexer.add("many_tiles", QUICK, scoring_backward, heads=33, dim=128, k=700, num_keys=300)
attention.add("counts", QUICK, attention_backward, rows=30, counts=True)
attention.add("infinite_sinks", QUICK, attention_backward, heads=16, sink=True, grad_lse=True, pattern="empty_rows")
attention.add("scores_near_100", QUICK, attention_backward, spread=40, sink=True)
attention.add("negative_scale", QUICK, attention_backward, spread=-2)
attention.add("value_dim", QUICK, attention_backward, value_dim=40)
for heads, dim in ((8, 576), (128, 512)):
    attention.add(
        f"h{heads}_d{dim}", FULL, attention_backward, gpus=1, rows=90, heads=heads, dim=dim, k=640, num_keys=3000
    )

# The same faults at the widths that tuned kernels take, where neighbouring rows may share their work.
_LATENT: dict[str, dict[str, Any]] = {
    "bf16": {"heads": 64, "rows": 5},
    "fp16": {"heads": 16, "rows": 18, "dim": 512, "dtype": torch.float16, "deterministic": True},
    "few_heads": {"heads": 8, "rows": 19, "counts": True, "num_keys": 700},
    "many_heads": {"heads": 128, "dim": 512, "grad_lse": True},
    "odd_heads": {"heads": 67, "k": 133, "dtype": torch.float16, "spread": -2},
    "infinite_sinks": {"heads": 32, "rows": 9, "sink": True, "grad_lse": True, "pattern": "empty_rows"},
    "scores_near_100": {"spread": 40, "sink": True},
    "late_columns": {"pattern": "late", "k": 1024, "num_keys": 256},
    "every_pick_is_key_0": {"pattern": "key_0", "rows": 20, "k": 200},
    "wide_rows": {"k": 4500, "num_keys": 300, "rows": 5},
    "rows/0": {"rows": 0},
    "k/0": {"k": 0},
    "num_keys/0": {"num_keys": 0},
}
for name, params in _LATENT.items():
    attention.add(f"latent/{name}", QUICK, partial(attention_backward, dim=576), **params)
