"""`keep_first`, `keep_last`, `top_blocks` and `within`: in `topk` and `indexer_topk`, and the steps that serve them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.builders import BF16, FLOATS, FP32, SCORES
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.oracles.mark_logits import mark_logits as expected_marks
from sieveops._conformance.scenes import INDEX_FORMATS, INT32_MAX, PLAIN_FORMATS, empty_scene, garbage
from sieveops._conformance.shapes import BATCHES, MIB, add_batch_cases, bad_pages, peak_memory_within, uneven
from sieveops._conformance.trial import Call, Trial, same_results
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._ops.block_logits import block_logits
from sieveops._ops.force_ends import force_ends
from sieveops._ops.mark_logits import mark_logits
from sieveops._ops.resolve_picks import resolve_picks
from sieveops.conformance import compare

GROUPS = (
    ends := Cases("topk", "keep"),
    kept := Cases("indexer_topk", "keep"),
    by_blocks := Cases("indexer_topk", "top_blocks"),
    inside := Cases("indexer_topk", "within"),
    copies := Cases("force_ends"),
    scored := Cases("block_logits"),
    marks := Cases("mark_logits"),
    resolved := Cases("resolve_picks"),
)
params: dict[str, Any]


def _listed(t: Trial, batch: Batch, rows: int, count: int, block_size: int) -> Tensor:
    """Ascending blocks and then -1, of which the last may lie past the row's length."""
    return build.picked_positions(t, batch.row_lengths(rows).clamp(max=1 << 21) // block_size + 2, count)


def _topk(t: Trial, first: int = 3, last: int = 7, **params: Any) -> Call:
    return build.topk(t, **params).but(keep_first=first, keep_last=last)


for dtype in FLOATS:
    params = {"rows": 6, "lengths": (300, 0, 2, 9, 10, 33), "starts": True, "scores": True}
    ends.add(label(dtype), SMALL if dtype == BF16 else QUICK, _topk, dtype=dtype, values="mostly_masked", **params)
for values in ("equal", "non_finite", "rising", "falling"):
    ends.add(values, QUICK, _topk, values=values)
    params = {"rows": 9, "width": 70001, "k": 2048, "lengths": "uneven", "scores": True}
    ends.add(f"{values}/9x70001", QUICK, _topk, first=16, last=1024, values=values, **params)
for first, last in ((32, 0), (0, 32), (16, 16)):
    ends.add(f"all_of_k/{first}+{last}", QUICK, _topk, first=first, last=last)
ends.add("width/0", SMALL, _topk, width=0)
ends.add("several_runs", FULL, _topk, rows=300, width=100000, k=512, lengths="uneven", starts=True, scores=True)


@ends.define("by_heart", SMALL)
def _ends_by_heart(t: Trial) -> None:
    scores = t.floats([[math.nan, 5, 9, 7, -math.inf, 8]] * 3)
    window = {"lengths": t.ints([5, 9, 4]), "column_starts": t.ints([0, 2, -1])}
    got = t.run(Call(ops.topk, scores=scores, k=3, **window, keep_first=1, keep_last=1, return_scores=True))
    compare.exact(got[0], t.ints([[0, 2, 4], [0, 1, 3], [1, 2, 3]]), "positions")
    compare.exact(got[1], t.floats([[math.inf, middle, math.inf] for middle in (9, 7, 5)]), "scores")


promises.add_promises(
    ends,
    tiny=partial(_topk, rows=3, lengths="uneven", starts=True, scores=True),
    serving={"": partial(_topk, first=16, last=1024, rows=4, width=70000, k=2048, lengths="uneven")},
    largest=partial(_topk, rows=promises.MOST_ROWS, width=promises.LONGEST, k=2048, lengths="uneven"),
)


def _picks(
    t: Trial,
    *,
    first: int = 0,
    last: int = 0,
    top: int | None = None,
    listed: int | None = None,
    block_size: int = 8,
    k: int = 40,
    heads: int = 32,
    **params: Any,
) -> Call:
    call = build.indexer_topk(t, k=k, heads=heads, **params)
    within = None if listed is None else _listed(t, call["batch"], len(call["q"]), listed, block_size)
    return call.but(keep_first=first, keep_last=last, top_blocks=top, within=within, block_size=block_size)


_LONGCAT: dict[str, Any] = {"k": 2048, "first": 16, "last": 1024}
# Each form's options: at a size for the interpreter, and as a model has them.
_FORMS: dict[str, tuple[Cases, dict[str, Any], dict[str, Any]]] = {
    "keep": (kept, {"first": 3, "last": 9, "scores": True}, _LONGCAT),
    "top_blocks": (by_blocks, {"top": 6}, {"k": 512, "top": 2048}),
    "within": (inside, {"listed": 9, "scores": True}, {"k": 512, "listed": 2048}),
}
for cases, small, real in _FORMS.values():
    tiny, full = partial(_picks, **small), partial(_picks, **real)
    add_batch_cases(cases, tiny, "any_")
    cases.add("garbage/pages", QUICK, bad_pages, builder=tiny, lengths=(330, 40), page_size=16)
    cases.add("k/0", QUICK, _picks, **{**small, "k": 0, "first": 0, "last": 0})
    cases.add("workspace/none", QUICK, tiny, workspace=0, rows=(2, 1), padding=1)
    for format in (*INDEX_FORMATS, *PLAIN_FORMATS):
        cases.add(f"format/{format}", QUICK, tiny, format=format)
    for format in ("int8_index_split", "bf16"):
        cases.add(f"ascend/{format}", QUICK, tiny, format=format, lengths=(0, 9, 41, 300), rows=(1, 2, 3, 2))
    cases.add("decode/edges", QUICK, full, lengths=(1, 8, 9, 513, 2049, 16384, 16385))
    cases.add("decode/32x64k", QUICK, full, 1, lengths=uneven(32, 65536), scores=True)
    cases.add("verify", QUICK, full, 1, lengths=uneven(8, 40000), rows=4, ratio=2)
    cases.add("prefill", FULL, full, 1, lengths=(30000, 515), rows=(700, 515), padding=3, workspace=32 * MIB)
    promises.add_promises(
        cases,
        tiny=partial(tiny, lengths=(150,), rows=2),
        serving={"": promises.over(full, promises.LENGTHS)},
        largest=partial(full, **promises.WIDE),
        growing=full,
    )
for block_size in (1, 3, 64, 1000):
    params = {"block_size": block_size, "lengths": (2500, 700), "rows": 2, "page_size": 16}
    by_blocks.add(f"block_size/{block_size}", QUICK, _picks, top=2, **params)
    inside.add(f"block_size/{block_size}", QUICK, _picks, listed=max(200 // block_size, 2), **params)
by_blocks.add("none", QUICK, _picks, top=0)
by_blocks.add("with_kept_ends", QUICK, _picks, top=6, first=9, last=9, scores=True)
inside.add("no_blocks", QUICK, _picks, listed=0, scores=True, top=2)
inside.add("with_all_else", SMALL, _picks, listed=17, top=5, first=9, last=20, scores=True)
inside.add("ascend/with_all_else", QUICK, _picks, listed=17, top=5, first=9, last=20, format="bf16", page_size=16)
kept.add("all_of_k", QUICK, _picks, first=15, last=25)


def _plain_keys(t: Trial, keys: Sequence[float], length: int, k: int, **options: Any) -> Any:
    """One row, whose logits are its keys: a ReLU passes all but NaN."""
    scoring = {"q": t.full(1, 1, 1, 1), "weights": t.full(1, 1, 1), "batch": Batch(t.ints([length]))}
    cache = PagedCache("fp32", t.floats(list(keys)).view(1, -1, 1))
    return t.run(Call(ops.indexer_topk, **scoring, cache=cache, k=k, **options))


@by_blocks.define("by_heart", SMALL)
def _blocks_by_heart(t: Trial) -> None:
    """The newest block scores lowest, and holds high keys that the row does not see yet. One block holds a NaN."""
    positions, blocks = _plain_keys(t, [2, 3, 7, math.nan, 5, 4, 5, 1, 0, 99], 9, 2, top_blocks=3, block_size=2)
    compare.exact(positions, t.ints([[2, 4]]), "positions")
    compare.exact(blocks, t.ints([[1, 2, 4]]), "blocks")


@inside.define("by_heart", SMALL)
def _within_by_heart(t: Trial) -> None:
    keys, options = [9, 9, 1, math.nan, 9, 9, 2, 99], {"within": t.ints([[1, 3, -1]]), "block_size": 2}
    compare.exact(_plain_keys(t, keys, 7, 1, **options), t.ints([[6]]), "positions")
    compare.exact(_plain_keys(t, keys, 7, 4, **options), t.ints([[2, 3, 6, -1]]), "a short row's positions")


@inside.define("garbage/blocks", SMALL)
def _any_blocks(t: Trial) -> None:
    """The result is unspecified, but no kernel may stray."""
    call = _picks(t, listed=30, top=4, first=2, last=5, scores=True)
    t.run(call.but(within=garbage(t, call["within"].flip(1) // 2, 0.4)))


@inside.define("every_block", QUICK)
def _every_block(t: Trial) -> None:
    call = _picks(t, k=512, lengths=(5000, 4097, 300), rows=2, scores=True)
    whole, listed = t.run(call), t.check(call.but(within=t.arange(640).repeat(6, 1)))
    if t.has_invariant_logits:
        same_results(listed, whole, "within every block")


@inside.define("memory/2048x32k", QUICK, gpus=1)
def _within_budget(t: Trial) -> None:
    call = t.move(_picks(t, k=512, listed=2048, top=256, lengths=(32768,), rows=(2048,), workspace=48 * MIB))
    compare.verify(call.op, peak_memory_within(t, call, 48 * MIB), rows=[0, 1000, 2047], **call.arguments)


def _random_picks(t: Trial, roams: bool) -> Call:
    k = draw.size(t, 1000)
    options: dict[str, Any] = {name: draw.size(t, 300) if draw.flip(t) else None for name in ("top", "listed")}
    options |= {name: t.random.randint(0, k // 2) * draw.flip(t) for name in ("first", "last")}
    block_size = draw.size(t, 40) if roams else 8
    return _picks(t, k=k, block_size=block_size, scores=draw.flip(t), **options, **draw.scoring(t, roams))


draw.add_random_cases(inside, _random_picks, 32)


def _force_ends(t: Trial, rows: int = 5, width: int = 70, dtype: torch.dtype = FP32, is_whole: bool = False) -> Call:
    bounds = (None if is_whole else garbage(t, t.integers(-5, width, rows), 0.15) for _ in range(2))
    window = dict(zip(("lengths", "column_starts"), bounds, strict=True))
    tables = {name: t.normal(rows, width).to(dtype) for name in ("scores", "copy")}
    return Call(force_ends, **tables, **window, keep_first=2, keep_last=5)


for dtype in FLOATS:
    copies.add(label(dtype), SMALL, _force_ends, rows=12, dtype=dtype)
copies.add("whole_rows", SMALL, _force_ends, is_whole=True)
copies.add("long_rows", QUICK, _force_ends, rows=20, width=100003, dtype=BF16)
copies.add("rows/70000", FULL, _force_ends, rows=70000, width=9)
promises.add_promises(
    copies,
    tiny=_force_ends,
    serving={"": partial(_force_ends, rows=8, width=40000)},
    largest=partial(_force_ends, rows=promises.MOST_ROWS),
)


def _block_logits(t: Trial, count: int = 11, block_size: int = 8, heads: int = 32, **params: Any) -> Call:
    """Blocks in any order, with repeats and garbage."""
    arguments = build.scoring(t, heads=heads, **params)
    rows = len(arguments["q"])
    known = arguments["batch"].row_lengths(rows)[:, None] // block_size + 2
    blocks = garbage(t, t.integers(0, 2**30, rows, count) % known, 0.15)
    return Call(block_logits, **arguments, blocks=blocks, block_size=block_size)


add_batch_cases(scored, _block_logits, "any_")
for format in (*INDEX_FORMATS, *PLAIN_FORMATS):
    scored.add(f"format/{format}", SMALL if format in ("fp8_index", "fp32") else QUICK, _block_logits, format=format)
_VARIED: dict[str, dict[str, Any]] = {
    **{f"heads/{heads}": {"heads": heads} for heads in (1, 12, 16, 33, 64, 100)},
    **{f"page_size/{size}": {"page_size": size} for size in (1, 7, 256)},
    **{f"block_size/{size}": {"block_size": size, "count": 700 // size + 1} for size in (1, 5, 32, 200)},
    **{f"held/{held}": {"held": held} for held in ("layered", "padded_pages", "misaligned")},
    **{f"dim/{dim}": {"dim": dim} for dim in (32, 64)},
    "query/bfloat16": {"dtype": BF16},
    "many_rows": {"rows": 200},
}
for name, params in _VARIED.items():
    scored.add(name, QUICK, _block_logits, **{"lengths": (3000, 700), "count": 70, **params})
promises.add_promises(
    scored,
    tiny=partial(_block_logits, rows=2),
    serving={"": promises.over(_block_logits, promises.LENGTHS, count=2048)},
    largest=partial(_block_logits, **promises.WIDE),
    growing=_block_logits,
)


def _candidates(
    t: Trial, lengths: Sequence[int] = (150, 31), listed: int | None = 12, block_size: int = 8, **scene: Any
) -> dict[str, Any]:
    built = empty_scene(t, "fp8_index", lengths, **scene)
    within = None if listed is None else garbage(t, _listed(t, built.batch, built.num_rows, listed, block_size), 0.1)
    width = built.batch.width(built.cache) if listed is None else listed * block_size
    logits = SCORES["non_finite"](t, built.num_rows, width)
    return {"logits": logits, "batch": built.batch, "cache": built.cache, "within": within, "block_size": block_size}


def _mark_logits(t: Trial, by_row: bool = False, **params: Any) -> Call:
    candidates = _candidates(t, **params)
    keep_from = garbage(t, t.integers(0, 150, len(candidates["logits"]))) if by_row else None
    return Call(mark_logits, **candidates, keep_first=5, keep_last=11, keep_from=keep_from, scores_blocks=True)


def _marks_and_results(t: Trial, **params: Any) -> None:
    call = bad_pages(t, _mark_logits, page_size=16, **params)
    t.check(call)
    counts, scores = expected_marks(**call.but(logits=call["logits"].clone()).arguments)
    got_counts, got_scores = (each.to(t.home) for each in t.launch(t.place(call)))
    compare.exact(got_counts, counts, "counts")
    is_specified = t.arange(scores.shape[1]) < counts[1, :, None]
    compare.exact(got_scores.where(is_specified, -math.inf), scores, "the blocks' scores")


def _resolve_picks(t: Trial, k: int = 40, scores: bool = True, **params: Any) -> Call:
    candidates = _candidates(t, **params)
    rows, width = candidates["logits"].shape
    columns = garbage(t, t.integers(0, max(width, 1), rows, k), 0.1, width)
    columns[::2, -1:] = columns[1::4, -1:] = -1
    return Call(resolve_picks, **candidates, columns=columns, return_scores=scores)


for listed in (None, 12):
    form = "whole" if listed is None else "within"
    for block_size, size in ((8, SMALL), (5, SMALL), (1, QUICK), (300, QUICK)):
        params = {"listed": listed, "block_size": block_size, "lengths": (200, 47, 0), "rows": 2}
        marks.add(f"{form}/block_size/{block_size}", size, _marks_and_results, by_row=block_size == 5, **params)
        resolved.add(f"{form}/block_size/{block_size}", size, bad_pages, builder=_resolve_picks, page_size=16, **params)
    params = {"listed": listed and 3000, "lengths": (70000, 2100, 2000), "rows": 2}
    marks.add(f"{form}/long_rows", QUICK, _marks_and_results, **params)
    resolved.add(f"{form}/long_rows", QUICK, _resolve_picks, k=2051, scores=False, **params)
    for name, shape in BATCHES.items():
        marks.add(f"{form}/batch/{name}", QUICK, _mark_logits, listed=listed, **shape)
        resolved.add(f"{form}/batch/{name}", QUICK, _resolve_picks, k=66, listed=listed, **shape)
marks.add("one_block", QUICK, _marks_and_results, listed=None, block_size=INT32_MAX)
for cases, builder in ((marks, partial(_mark_logits, by_row=True)), (resolved, partial(_resolve_picks))):
    promises.add_promises(
        cases,
        tiny=partial(builder, rows=(2, 1)),
        serving={"": promises.over(builder, promises.LENGTHS, listed=None)},
        largest=partial(builder, **promises.WIDE),
    )
