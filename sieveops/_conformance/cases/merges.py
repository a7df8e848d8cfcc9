"""`merge_partials` and `merge_topk`."""

import math
from functools import partial
from typing import Any

import torch

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.builders import FLOATS, FP32, SCORES
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import INT32_MAX
from sieveops._conformance.trial import Call, Trial
from sieveops.conformance import compare

partials, candidates = GROUPS = Cases("merge_partials"), Cases("merge_topk")
params: dict[str, Any]

for dtype in FLOATS:
    partials.add(label(dtype), SMALL, build.merge_partials, dtype=dtype, rows=2, heads=4)
    partials.add(f"{label(dtype)}/sink", QUICK, build.merge_partials, dtype=dtype, sink=True)
for parts, rows, heads, dim, size in (
    (0, 2, 3, 64, SMALL),
    (1, 2, 3, 64, SMALL),
    (2, 0, 8, 512, SMALL),
    (5, 1, 3, 37, SMALL),
    (2, 3, 1, 1, QUICK),
    (8, 33, 12, 512, QUICK),
    (16, 2, 128, 576, QUICK),
    (33, 2, 5, 128, QUICK),
    (130, 1, 4, 1030, FULL),
    (4, 600, 64, 128, FULL),
    (2, 70000, 1, 16, FULL),
):
    name = f"shape/{parts}x{rows}x{heads}x{dim}"
    partials.add(name, size, build.merge_partials, parts=parts, rows=rows, heads=heads, dim=dim, sink=parts % 2 == 1)
for name, offset, spread in (("very_negative", -3000, 3), ("very_positive", 3000, 3), ("far_apart", 0, 200)):
    partials.add(f"lses/{name}", QUICK, build.merge_partials, offset=offset, spread=spread, dtype=FP32)


def _by_heart(t: Trial, outs: list[float], lses: list[float], out: float, lse: float) -> None:
    parts = t.floats(outs)[:, None, None, None].expand(-1, 1, 1, 8)
    got = t.check(Call(ops.merge_partials, outs=parts, lses=t.floats(lses)[:, None, None]))
    for name, result, value in zip(("out", "lse"), got, (out, lse), strict=True):
        expected = torch.full_like(result, value)
        compare.exact(result.where(~result.isclose(expected, atol=1e-4), expected), expected, name)


partials.add("natural_log", SMALL, _by_heart, outs=[0, 4], lses=[0, math.log(3)], out=3, lse=math.log(4))
for name, empty in (("minus_inf", -math.inf), ("plus_inf", math.inf), ("nan", math.nan)):
    partials.add(f"empty_part/{name}", SMALL, _by_heart, outs=[5, math.nan], lses=[0, empty], out=5, lse=0)
partials.add("all_empty", SMALL, _by_heart, outs=[math.nan] * 2, lses=[-math.inf, math.inf], out=0, lse=-math.inf)


@partials.define("sink/extremes", SMALL)
def _extreme_sinks(t: Trial) -> Call:
    call = build.merge_partials(t, rows=2, heads=6, dim=32)
    call["lses"][:, 0] = -math.inf
    return call.but(sink=t.floats([-math.inf, math.inf, 0, 1e4, -1e4, 60]))


@partials.define("sequences", QUICK)
def _sequences(t: Trial) -> Call:
    call = build.merge_partials(t)
    return call.but(outs=list(call["outs"]), lses=list(call["lses"]))


@partials.define("in_place", QUICK)
def _in_place(t: Trial) -> None:
    call = build.merge_partials(t, parts=4, rows=9, heads=16)
    placed = t.admit(t.place(call))
    compare.verify(call.op, t.launch(placed.but(out=placed["outs"][2])), **call.arguments)


for values in SCORES:
    size = SMALL if values in ("normal", "few_levels", "non_finite", "equal") else QUICK
    candidates.add(f"{values}/shuffled", size, build.merge_topk, values=values)
    params = {"parts": 4, "rows": 3, "width": 2048, "k": 2048, "values": values}
    candidates.add(f"{values}/4x2048/sorted", QUICK, build.merge_topk, is_sorted=True, **params)
    candidates.add(f"{values}/4x2048/shuffled", FULL, build.merge_topk, **params)
for parts, rows, width, k, size in (
    (0, 2, 8, 4, SMALL),
    (2, 0, 8, 4, SMALL),
    (2, 2, 0, 4, SMALL),
    (2, 2, 8, 0, SMALL),
    (1, 1, 1, 1, SMALL),
    (2, 2, 7, 40, SMALL),
    (1, 5, 2048, 2048, QUICK),
    (2, 33, 512, 512, QUICK),
    (8, 5, 2048, 2048, QUICK),
    (3, 4, 2051, 133, QUICK),
    (16, 2, 2048, 2048, FULL),
    (64, 2, 1024, 1024, FULL),
    (2, 2, 9000, 8192, FULL),
    (4, 600, 512, 512, FULL),
    (2, 70000, 4, 4, FULL),
):
    for order in ("sorted", "shuffled"):
        params = {"parts": parts, "rows": rows, "width": width, "k": k, "is_sorted": order == "sorted"}
        name = f"shape/{parts}x{rows}x{width}/k{k}/{order}"
        candidates.add(name, size if order == "sorted" else max(size, QUICK), build.merge_topk, **params)


@candidates.define("largest_positions", SMALL)
def _largest_positions(t: Trial) -> Call:
    call = build.merge_topk(t, values="few_levels", stride=INT32_MAX // 120)
    call["positions"][0, :, 0], call["scores"][0, :, 0] = INT32_MAX, 5
    return call


def _random_merge_partials(t: Trial, roams: bool) -> Call:
    shape = draw.size(t, 20), draw.size(t, 20), draw.size(t, 40), draw.size(t, 600) if roams else 512
    return build.merge_partials(t, *shape, dtype=t.random.choice(FLOATS), sink=draw.flip(t))


draw.add_random_cases(partials, _random_merge_partials, 16)
promises.add_promises(
    partials,
    tiny=partial(build.merge_partials, rows=2, heads=3, sink=True),
    serving={"": partial(build.merge_partials, parts=8, heads=64)},
    largest=partial(build.merge_partials, rows=promises.MOST_ROWS),
)


def _random_merge_topk(t: Trial, roams: bool) -> Call:
    width, k = (draw.size(t, 3000), draw.size(t, 3000)) if roams else (t.random.choice((512, 2048)),) * 2
    values = t.random.choice(list(SCORES))
    return build.merge_topk(t, draw.size(t, 9), draw.size(t, 9), width, k, values=values, is_sorted=not roams)


draw.add_random_cases(candidates, _random_merge_topk, 16)
promises.add_promises(
    candidates,
    tiny=build.merge_topk,
    serving={"": partial(build.merge_topk, parts=4, width=2048, k=2048, is_sorted=True)},
    largest=partial(build.merge_topk, rows=promises.MOST_ROWS),
)
