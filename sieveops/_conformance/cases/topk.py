"""`topk`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.builders import BF16, FLOATS, FP16, SCORES
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import INT32_MAX
from sieveops._conformance.trial import Call, Trial
from sieveops.conformance import compare

cases = Cases("topk")
GROUPS = (cases,)
topk = build.topk
params: dict[str, Any]
lengths: Sequence[int] | str | None

for values in SCORES:
    cases.add(f"{values}/2x300", SMALL, topk, values=values, scores=True)
    for rows, width, k, size, gpus in (
        (3, 5000, 2048, QUICK, 0),
        (3, 32768, 2048, QUICK, 0),
        (1, 131072, 2048, QUICK, 0),
        (24, 70001, 512, FULL, 0),
        (70, 20000, 1024, QUICK, 1),
        (150, 140000, 2048, FULL, 1),
        (600, 9000, 2048, FULL, 1),
        (3, 1 << 20, 2048, FULL, 0),
    ):
        lengths = "uneven" if rows > 3 else None
        name = f"{values}/{rows}x{width}"
        cases.add(name, size, topk, gpus, rows=rows, width=width, k=k, values=values, lengths=lengths)
for dtype in (FP16, BF16):
    for values in ("normal", "narrow", "non_finite", "few_levels", "beyond_fp16"):
        name, params = f"{label(dtype)}/{values}", {"dtype": dtype, "values": values, "scores": True}
        cases.add(f"{name}/2x301", SMALL if values == "non_finite" else QUICK, topk, width=301, **params)
        cases.add(f"{name}/5x40001", QUICK, topk, rows=5, width=40001, k=2048, lengths="uneven", starts=True, **params)
        cases.add(f"{name}/200x66000", FULL, topk, 1, rows=200, width=66000, k=1024, lengths="uneven", **params)
for k in (1, 2, 31, 100, 512, 1024, 2047, 2051, 4096, 8192, 20000):
    size = QUICK if k in (1, 100, 512, 1024, 2051, 8192) else FULL
    lengths = (30000, k + 1, k, k - 1, 2 * k + 1, 4097)
    cases.add(f"k/{k}", size, topk, rows=6, width=30000, k=k, lengths=lengths, scores=True)
    cases.add(f"k/{k}/ties", FULL, topk, rows=6, width=30000, k=k, lengths=lengths, values="few_levels")
for rows, width, k in ((0, 9, 4), (2, 0, 4), (2, 9, 0), (1, 1, 1), (2, 5, 40), (3, 32, 32), (3, 33, 32)):
    cases.add(f"shape/{rows}x{width}/k{k}", SMALL, topk, rows=rows, width=width, k=k, values="non_finite", scores=True)
for rows in (1, 2, 8, 16, 17, 33, 64, 132, 133, 265, 513):
    params = {"rows": rows, "width": 50000, "k": 2048, "lengths": "uneven", "scores": rows % 2 == 1}
    cases.add(f"rows/{rows}", QUICK if rows <= 133 else FULL, topk, int(rows > 17), **params)
_EDGES = tuple(2**power + step for power in range(11, 18) for step in (-1, 0, 1))
cases.add("lengths/powers_of_two", FULL, topk, rows=len(_EDGES), width=131075, k=2048, lengths=_EDGES)
cases.add("lengths/prefill", FULL, topk, 1, rows=4096, width=4096, k=2048, lengths=tuple(range(1, 4097)))
cases.add("lengths/loose_width", QUICK, topk, rows=3, width=1 << 20, k=2048, lengths=(3000, 100, 9000))
cases.add("lengths/padded_rows", QUICK, topk, rows=5, width=131072, k=2048, lengths=(-4, -1, 0, 1, 5000))
cases.add("lengths/garbage", SMALL, topk, rows=5, lengths=(INT32_MAX, -INT32_MAX - 1, 301, 0, 1), scores=True)
cases.add("starts", SMALL, topk, rows=3, starts=True, lengths="uneven", scores=True)
cases.add("starts/no_lengths", SMALL, topk, starts=True)
cases.add("starts/long", QUICK, topk, rows=9, width=100003, k=2048, starts=True, lengths="uneven")
cases.add("starts/many_rows", FULL, topk, 1, rows=700, width=12345, k=2048, starts=True, lengths="uneven")
cases.add("rows/4096x64", QUICK, topk, rows=4096, width=64, k=16, lengths="uneven")
cases.add("rows/70000x64", FULL, topk, rows=70000, width=64, k=16, lengths="uneven")


def _garbage_starts(t: Trial, width: int, k: int, dtype: torch.dtype) -> Call:
    beyond = 2**32 + 5 if dtype == torch.int64 else INT32_MAX
    starts = t.ints([-20, width - 3, width, beyond, -beyond, 7, -width], dtype)
    lengths = t.ints([width // 2, width, 5, beyond, 50, beyond, 2 * width], dtype)
    return Call(ops.topk, scores=t.normal(7, width), k=k, lengths=lengths, column_starts=starts, return_scores=True)


cases.add("starts/garbage", SMALL, _garbage_starts, width=200, k=32, dtype=torch.int32)
cases.add("starts/garbage/int64", QUICK, _garbage_starts, width=40000, k=2048, dtype=torch.int64)


@cases.define("window", SMALL)
def _window(t: Trial) -> None:
    expected, length = t.ints([[1, 2, 3, 4]]), t.ints([5])
    call = Call(ops.topk, scores=t.floats([[1, 2, 3, 4, 5, 9, 9, 9]]), k=4, lengths=length)
    compare.exact(t.run(call), expected, "positions")
    for start in (1, 2, 3):
        scores = t.floats([[math.inf] * start + [1, 2, 3, 4, 5] + [math.inf] * (3 - start)])
        compare.exact(t.run(call.but(scores=scores, column_starts=t.ints([start]))), expected, "positions")


@cases.define("nan/all_but_ten", SMALL)
def _all_nan_but_ten(t: Trial) -> None:
    scores = t.full(math.nan, 1, 4096)
    scores[0, 100:110] = t.normal(10)
    expected = t.ints([[*range(100, 110)] + [-1] * 2038])
    compare.exact(t.run(Call(ops.topk, scores=scores, k=2048)), expected, "positions")


@cases.define("ties/100_runs", QUICK)
def _ties(t: Trial) -> None:
    scores = t.among([0.0, -0.0], 1, 8192)
    scores[0, 8000:8100] = 1
    call = t.move(Call(ops.topk, scores=scores, k=2048))
    expected = t.ints([[*range(1948), *range(8000, 8100)]])
    compare.exact(torch.cat([t.launch(call).to(t.home) for _ in range(100)]), expected.expand(100, -1), "positions")


@cases.define("5000_launches", FULL, gpus=1, is_heavy=True)
def _many_launches(t: Trial) -> None:
    call = Call(ops.topk, scores=t.normal(256, 151936), k=2048)
    first = t.check_unguarded(call, rows=[0, 255])
    # The torch backend has no barrier or counter to wear out, and would need minutes.
    for _ in range(20 if t.backend == "torch" else 5000):
        last = t.launch(call)
    compare.exact(last, first, "the last result")


@cases.define("offsets/516x1m", FULL, gpus=1, is_heavy=True)
def _wide_scores(t: Trial) -> None:
    result = t.check_unguarded(Call(ops.topk, scores=t.normal(1, 1 << 20).repeat(516, 1), k=2048), rows=[0])
    compare.exact(result, result[:1].expand(516, -1), "identical rows' positions")


@cases.define("offsets/past_2g_elements", FULL, is_heavy=True)
def _far_rows(t: Trial) -> None:
    stride = 2**30 + 2**20
    scores = torch.empty(2 * stride + 5000, dtype=BF16, device=t.home).as_strided((3, 5000), (stride, 1))
    t.check_unguarded(Call(ops.topk, scores=scores.copy_(t.normal(3, 5000)), k=2048))


def _random_topk(t: Trial, roams: bool) -> Call:
    k = draw.size(t, 5000) if roams else t.random.choice((512, 1024, 2048))
    params: dict[str, Any] = {"values": t.random.choice(list(SCORES)), "starts": draw.flip(t), "scores": draw.flip(t)}
    dtype, lengths = t.random.choice(FLOATS) if roams else torch.float32, t.random.choice((None, "uneven"))
    return build.topk(t, draw.size(t, 20), k // 2 + draw.size(t, 100_000), k, dtype=dtype, lengths=lengths, **params)


draw.add_random_cases(cases, _random_topk, 32)
promises.add_promises(
    cases,
    tiny=partial(build.topk, rows=3, lengths="uneven", starts=True, scores=True),
    serving={
        "": partial(build.topk, rows=4, width=70000, k=2048, lengths="uneven", values="rectified"),
        "many_rows": partial(build.topk, rows=140, width=9000, k=2048, lengths="uneven", scores=True),
    },
    largest=partial(build.topk, rows=promises.MOST_ROWS, width=promises.LONGEST, k=2048, lengths="uneven"),
)
