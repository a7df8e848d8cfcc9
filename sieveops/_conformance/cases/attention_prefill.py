"""Prefill in which neighbouring rows pick mostly the same keys, and what a backend that exploits it must still do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sieveops._conformance import builders as build
from sieveops._conformance.case import FULL, Cases
from sieveops._conformance.scenes import fill, garbage
from sieveops._conformance.trial import Call, Trial, same_results
from sieveops._data.batch import Batch
from sieveops.conformance import oracle

cases = Cases("sparse_attention")
GROUPS = (cases,)

_K = 2048
_ROWS_IN_COMMON = 75
_ONE_REQUEST: dict[str, Any] = {"lengths": (18000,), "rows": 1903}
# Two prompts that end inside a group of rows, one that starts at 0, decode requests, an empty one and padding.
_MIXED: dict[str, Any] = {
    "lengths": (7000, 12000, 700, 0, 5000, 10000),
    "rows": (1, 1205, 700, 0, 1, 803),
    "padding": 9,
}
SHORT_PROMPTS: dict[str, Any] = {"lengths": (120,) * 33, "rows": 120}
# The formats, heads and rows that reach each prefill route under compute-sanitizer.
SANITIZED = (("bf16", 8, 1903), ("fp8_ds_mla", 16, 1903), ("fp8_ds_mla", 64, 703), ("fp4_ds_v41", 64, 703))


def _picks(t: Trial, lengths: Tensor, overlap: float) -> Tensor:
    """The best of scores of which runs of rows have `overlap` times their own part in common."""
    rows, width = len(lengths), max(int(lengths.max()), _K)
    common = t.normal(rows // _ROWS_IN_COMMON + 1, width)[t.arange(rows) // _ROWS_IN_COMMON]
    return oracle.topk(t.normal(rows, width) + overlap * common, _K, lengths=lengths)[0]


def neighbours(t: Trial, *, overlap: float = 3, slots: bool = False, counts: bool = False, **params: Any) -> Call:
    call = build.sparse_attention(t, pattern="all", returns="lse,max", **_ONE_REQUEST | params)
    batch, rows = call["batch"], len(call["q"])
    call = call.but(indices=_picks(t, batch.row_lengths(rows), overlap))
    if counts:
        call = call.but(counts=t.integers(-1, 3 * _K, rows))
    return call.but(indices=oracle.to_slots(call["indices"], batch, call["cache"]), batch=None) if slots else call


def unsorted(t: Trial, call: Call) -> Call:
    indices = call["indices"]
    return call.but(indices=garbage(t, indices.gather(1, t.uniform(*indices.shape).argsort(1)), 0.05))


def repeats(t: Trial, call: Call) -> Call:
    call["indices"][5::90, 7:300] = call["indices"][5::90, 7:8]
    return call


def neighbours_nan(t: Trial, call: Call) -> Call:
    """A few rows pick a key that holds NaN or an infinity. Those beside them do not."""
    indices, rows = call["indices"], t.ints([3, 700, 1501]).long()
    position = indices[rows[0], 100].item()
    slots = oracle.to_slots(torch.full_like(indices[:, :1], position), call["batch"], call["cache"])[:1, 0]
    value = math.inf if call["cache"].format == "fp16" else math.nan
    cache = call["cache"]
    if cache.layout.scales is None:
        oracle.store(cache, t.full(value, 1, cache.dim), slots)
    else:
        scales = cache.fields.scales
        scales[slots // cache.page_size, slots % cache.page_size] = 0xFF
    indices[indices == position] = -1
    indices[rows, 100] = position
    return call


def hole(t: Trial, call: Call) -> Call:
    call["batch"].block_table[:, 5] = call["cache"].num_pages
    return call


def _rows_without(call: Call, position: int) -> Sequence[int]:
    return (call["indices"] != position).all(1).nonzero()[:, 0].tolist()


def _changed(t: Trial, change: Callable[[Trial, Call], Call], **params: Any) -> Call:
    return change(t, neighbours(t, **params))


def _beside_nan(t: Trial, **params: Any) -> None:
    call = neighbours_nan(t, neighbours(t, **params))
    t.check(call, rows=_rows_without(call, int(call["indices"][3, 100])))


def _too_many_keys_to_widen(t: Trial, heads: int) -> None:
    """Each request alone would fit a scratch of 256 MiB in bf16, but not both."""
    built = build.sparse_attention(t, lengths=(130_000, 130_000), rows=4000, heads=heads, k=1, returns="")
    indices = _picks(t, t.full(4000, 8000, dtype=torch.int32), 3) * 31
    fill(t, built["cache"], oracle.to_slots(indices, built["batch"], built["cache"]).unique())
    t.check_unguarded(built.but(indices=indices, plain_topk=False), rows=range(0, 8000, 41))


def _invariant(t: Trial, **params: Any) -> None:
    call = neighbours(t, batch_invariant=True, **params)
    whole, batch, rows = t.run(call), call["batch"], slice(40, 43)
    alone = Batch(batch.row_lengths(len(call["q"]))[rows], batch.block_table)
    few = t.check(call.but(q=call["q"][rows], indices=call["indices"][rows], batch=alone))
    same_results(few, [each[rows] for each in whole], "of rows without their neighbours")


def few_picks(t: Trial, rows: int, **params: Any) -> Call:
    """Light enough for compute-sanitizer's racecheck. Its repeats leave some rows ungrouped."""
    call = repeats(t, neighbours(t, lengths=(5000,), rows=rows, **params))
    return call.but(counts=t.integers(130, 200, rows))


def _some_rows(t: Trial, **params: Any) -> None:
    """Few enough for an oracle on the CPU, as under compute-sanitizer."""
    t.check(few_picks(t, **params), rows=range(0, params["rows"], 19))


def _add(name: str, body: Callable[..., Call | None], **params: Any) -> None:
    cases.add(f"neighbours/{name}", FULL, body, gpus=1, **params)


for format, heads in (("bf16", 8), ("fp8_ds_mla", 16), ("fp8_ds_mla", 64)):
    name = f"{format}/h{heads}"
    _add(f"{name}/shared", neighbours, format=format, heads=heads)
    _add(f"{name}/mixed_batch", neighbours, format=format, heads=heads, sink=True, rope=64, **_MIXED)
    _add(f"{name}/slots_and_counts", neighbours, format=format, heads=heads, slots=True, counts=True)
    _add(f"{name}/packed", neighbours, format=format, heads=heads, kind="packed", lengths=(7000, 9000), rows=1000)
    _add(f"{name}/short_prompts", neighbours, format=format, heads=heads, **SHORT_PROMPTS)
    _add(f"{name}/nan", _beside_nan, format=format, heads=heads)
    _add(f"{name}/batch_invariant", _invariant, format=format, heads=heads)
    for change in (unsorted, repeats, hole):
        _add(f"{name}/{change.__name__}", _changed, change=change, format=format, heads=heads)
for overlap in (0, 1):
    _add(f"bf16/h16/overlap{overlap}", neighbours, format="bf16", overlap=overlap)
_add("fp16/h12/nan", _beside_nan, format="fp16", heads=12)
_add("bf16/h3/rope_free", neighbours, format="bf16", heads=3, dim=512)
_add("fp8_ds_v4/h8/odd_pages", neighbours, format="fp8_ds_v4", heads=8, page_size=14, kind="paged")
_add("fp8_ds_v4/h96/any_scales", neighbours, format="fp8_ds_v4", heads=96, any_scales=True)
_add("fp8_ds_mla_nope/h32/any_scales", neighbours, format="fp8_ds_mla_nope", heads=32, any_scales=True)
for heads in (8, 64):
    cases.add(f"neighbours/h{heads}/long_requests", FULL, _too_many_keys_to_widen, gpus=1, is_heavy=True, heads=heads)
for format, heads, rows in SANITIZED:
    cases.add(f"neighbours/{format}/h{heads}/some_rows", FULL, _some_rows, format=format, heads=heads, rows=rows)
