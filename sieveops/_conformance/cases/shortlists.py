"""`indexer_topk` over rows far longer than k, where a backend may keep only the scores that pass a guessed threshold.

The bounds and workspaces are those at which `cuda_sm90` does so, and the scores are made to mislead its guess.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance import promises
from sieveops._conformance.case import FULL, QUICK, Cases
from sieveops._conformance.oracles.indexer_topk import best_of, reference
from sieveops._conformance.scenes import INDEX_FORMATS, INT32_MAX
from sieveops._conformance.shapes import MIB, bad_pages, peak_memory_within, uneven, with_batch
from sieveops._conformance.trial import Call, Trial
from sieveops._data.cache import PagedCache
from sieveops.conformance import compare, oracle

cases = Cases("indexer_topk", "shortlist")
GROUPS = (cases,)
params: dict[str, Any]

_SCORING = ("q", "weights", "cache", "batch")


def picks(
    t: Trial,
    lengths: Sequence[int] = (2400,),
    rows: int | Sequence[int] = 4,
    *,
    k: int = 8,
    runs: int = 1,
    keep: tuple[int, int] = (0, 0),
    **params: Any,
) -> Call:
    """A call with a loose bound, and a workspace in which one key in 32 is sampled."""
    width = int(2 * (math.sqrt(k) + 29) ** 2)
    count = (rows * len(lengths) if isinstance(rows, int) else sum(rows)) + params.get("padding", 0)
    workspace = -(-count // runs) * 4 * width
    params = {"heads": 4, "scores": True, "capacity": 5 * width, "workspace": workspace, **params}
    return build.indexer_topk(t, lengths=lengths, rows=rows, k=k, **params).but(keep_first=keep[0], keep_last=keep[1])


def _scaled_by(t: Trial, call: Call, scales: Tensor) -> Call:
    """One key at every position of the first request, times `scales`. Odd rows' scores are negated."""
    cache: PagedCache = call["cache"]
    values, _, stored, _ = cache.fields
    assert stored is not None
    slots = oracle.to_slots(t.arange(len(scales)).expand(len(call["q"]), -1), call["batch"], cache)[-1].long()
    pages, offsets = slots // cache.page_size, slots % cache.page_size
    values[pages, offsets] = values[pages[0], offsets[0]].clone()
    q = call["q"]
    q[:, 1] = (-q[:, 0].float()).to(q.dtype)  # so that one of the two counts
    stored[pages, offsets] = scales[:, None].contiguous().view(stored.dtype)
    signs = 1 - t.arange(len(call["q"])) % 2 * 2
    return call.but(weights=call["weights"].abs() * signs[:, None])


def patterned(t: Trial, values: str, length: int = 2400, **params: Any) -> Call:
    scales = build.SCORES[values](t, 1, length)[0]
    scales = scales.where(scales.isfinite(), math.nan)
    return _scaled_by(t, picks(t, (length,), **params), scales if values == "clustered" else (scales / 8).exp())


def misleading(t: Trial, length: int = 2400, stride: int = 32, **params: Any) -> Call:
    """The keys that are sampled score highest, so too few pass; or in odd rows lowest, so too many do."""
    scales = 1 + t.uniform(length)
    hashes = ((index + 1) * 0x9E3779B1 % 2**32 for index in range(length // stride))
    offsets = ((each ^ each >> 15) * 0x85EBCA6B % 2**32 * stride >> 32 for each in hashes)
    scales[[index * stride + offset for index, offset in enumerate(offsets)]] += 2
    return _scaled_by(t, picks(t, (length,), **params), scales)


def few_numbers(t: Trial, length: int = 2400, **params: Any) -> Call:
    """Fewer than k scores are not NaN."""
    call = picks(t, (length,), **params)
    scales = t.full(math.nan, length)
    scales[t.permutation(length)[: call["k"] // 2]] = 1 + t.uniform(call["k"] // 2)
    return _scaled_by(t, call, scales)


def few_seen(t: Trial, length: int = 2400, page_size: int = 4, **params: Any) -> Call:
    """Long rows that see k positions or fewer, and so get even those that score NaN."""
    call = picks(t, (length,), page_size=page_size, **params)
    if call["cache"].format == "fp8_index":
        call = _scaled_by(t, call, (1 + t.uniform(length)).where(t.arange(length) % 2 == 0, math.nan))
    table, pages = call["batch"].block_table, t.permutation(length // page_size - 1)[: call["k"] // page_size]
    return with_batch(call, block_table=torch.full_like(table, -1).index_copy_(1, pages.long(), table[:, pages]))


def unequal_scales(t: Trial) -> Call:
    """Some keys have a different scale for each group of dimensions."""
    call = picks(t, (3000, 500), format="fp8_index_ue8m0", heads=32)
    scales = call["cache"].fields.scales
    is_changed = (t.uniform(*scales.shape[:2], 1) < 0.005) & (scales < 200)
    scales.copy_(scales + t.integers(0, 3, *scales.shape) * is_changed)
    return call


def exactly(t: Trial, builder: Any = picks, **params: Any) -> None:
    """Beyond the oracle's margin: the picks are the best of the backend's own logits, whose bits they have."""
    call = builder(t, **params)
    result = t.check(call)
    scoring = {name: call[name] for name in _SCORING}
    logits = t.run(Call(ops.indexer_logits, **scoring))
    if not t.has_invariant_logits:
        return
    want = reference(**scoring, keep_first=call["keep_first"], keep_last=call["keep_last"]).logits
    logits = logits[:, : want.values.shape[1]].masked_fill(want.values == math.inf, math.inf)
    positions = best_of(want._replace(values=logits.double()), call["k"])
    compare.exact(result[0] if call["return_scores"] else result, positions, "positions")
    if call["return_scores"]:
        scores = logits.gather(1, positions.clamp(min=0).long()).masked_fill(positions < 0, -math.inf)
        got, expected = (each.masked_fill(each.isnan(), math.nan) for each in (result[1], scores))
        compare.same_bits(got, expected, "scores")


def bad_bounds(t: Trial) -> None:
    """Two requests claim the same rows, which has no right result, but may not make a kernel stray."""
    call = picks(t, (4000, 2400, 100, 3000), (2, 1, 3, 1))
    for bounds in ([0, 5, 2, 9, 3], [-4, 1, INT32_MAX, 3, 7], [0, 7, 0, 7, 7]):
        t.run(with_batch(call, cu_seqlens_q=t.ints(bounds)))


LARGE: dict[str, Any] = {"length": 70000, "rows": 300, "k": 2048, "workspace": 64 * MIB, "capacity": 200_000}
KEEPING: dict[str, Any] = {"rows": 17, "keep": (2, 3)}
MIXED: dict[str, Any] = {"lengths": (2300, 5, 0, 700, 4100, 1900), "rows": (1, 5, 0, 20, 35, 1), "padding": 2}

cases.add("passes", QUICK, exactly)
cases.add("misleading", QUICK, exactly, builder=misleading, length=2500, k=32)
cases.add("few_seen", QUICK, exactly, builder=few_seen)
cases.add("equal", QUICK, exactly, builder=patterned, values="equal")
cases.add("few_numbers", QUICK, exactly, builder=few_numbers)
for values in ("clustered", "few_levels", "rectified", "non_finite", "rising", "periodic", "late_burst"):
    cases.add(values, QUICK, exactly, builder=patterned, values=values, length=9000, k=100)
    params = {"heads": 32, **LARGE}
    cases.add(f"{values}/300x70k", FULL, exactly, gpus=1, builder=patterned, values=values, **params)
for heads in (16, 32, 64):
    cases.add(f"heads{heads}/mixed", QUICK, exactly, heads=heads, k=50, **MIXED)
    cases.add(f"heads{heads}/misleading", QUICK, exactly, builder=misleading, heads=heads, length=7000, k=50)
    params = {"heads": heads, **LARGE}
    cases.add(f"heads{heads}/misleading/300x70k", FULL, exactly, gpus=1, builder=misleading, stride=72, **params)
for format in INDEX_FORMATS:
    cases.add(f"format/{format}", QUICK, exactly, format=format, heads=32, lengths=(2500, 300))
    cases.add(f"format/{format}/few_seen", QUICK, exactly, builder=few_seen, format=format, heads=32, k=18)
cases.add("format/unequal_scales", QUICK, exactly, builder=unequal_scales)
cases.add("format/end_to_end", QUICK, exactly, format="fp8_index_split", kind="packed", page_size=1, **MIXED)
cases.add("format/narrow", QUICK, exactly, format="fp8_index_split", dim=64, held="layered")
for kind in ("paged", "packed"):
    cases.add(f"batch/{kind}", QUICK, exactly, kind=kind, **MIXED)
cases.add("batch/compressed", QUICK, exactly, lengths=(9000, 7700), rows=9, ratio=4)
cases.add("batch/across_the_width", QUICK, exactly, lengths=(2036,), rows=40)
cases.add("batch/in_runs", QUICK, exactly, runs=3, scores=False, **MIXED)
cases.add("batch/in_runs/misleading", QUICK, exactly, builder=misleading, rows=15, runs=3)
cases.add("garbage/pages", QUICK, exactly, builder=partial(bad_pages, builder=picks), lengths=(5000, 900))
cases.add("garbage/cu_seqlens_q", QUICK, bad_bounds)
for k in (1, 2048, 2560):
    cases.add(f"k/{k}", QUICK, exactly, k=k, lengths=(20000, 12000, k + 1))
cases.add("thinned_sample", FULL, exactly, lengths=(250_000,))
cases.add("keep", QUICK, exactly, **KEEPING)
cases.add("keep/mixed", QUICK, exactly, k=300, keep=(40, 200), **MIXED)
cases.add("keep/all_of_k", QUICK, exactly, **{**KEEPING, "keep": (4, 4)})
cases.add("keep/tight_bound", QUICK, exactly, lengths=(300, 17), capacity=0, **KEEPING)
cases.add("keep/misleading", QUICK, exactly, builder=misleading, length=3000, k=50, **KEEPING)
cases.add(
    "keep/garbage/pages", QUICK, exactly, builder=partial(bad_pages, builder=picks), k=200, rows=17, keep=(130, 70)
)


@cases.define("memory/wide_table", FULL, gpus=1)
def _wide_table(t: Trial) -> None:
    call = t.move(picks(t, uneven(4, 30000), 500, k=2048, heads=32, capacity=1 << 20, workspace=64 * MIB))
    compare.verify(call.op, peak_memory_within(t, call, 64 * MIB), rows=[0, 499, 500, 1999], **call.arguments)


promises.add_serving_promises(
    cases,
    {"": promises.over(picks, promises.LENGTHS, rows=5, k=100), "misleading": partial(misleading, length=3000, k=32)},
    gpus=1,  # in so small a workspace, PyTorch ops take thousands of steps
)
