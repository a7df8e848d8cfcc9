"""The internal ops of `dcp` and `compat`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from sieveops._conformance import promises
from sieveops._conformance.builders import FLOATS, FP32, SCORES
from sieveops._conformance.case import QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import INT32_MAX, empty_scene, garbage
from sieveops._conformance.trial import Call, Trial
from sieveops._data.batch import Batch
from sieveops._ops.shard_candidates import shard_candidates
from sieveops._ops.shard_lengths import shard_lengths
from sieveops._ops.shift_logits import shift_logits
from sieveops.conformance import compare

lengths_cases, candidates, shifts = GROUPS = Cases("shard_lengths"), Cases("shard_candidates"), Cases("shift_logits")

_Place = tuple[int, int, int]


def _sharded(t: Trial, lengths: Sequence[int], place: _Place, **scene: Any) -> tuple[int, dict[str, Any]]:
    built = empty_scene(t, "fp8_index", lengths, **scene)
    return built.num_rows, {"batch": built.batch, **dict(zip(("rank", "world_size", "interleave"), place, strict=True))}


def _lengths(t: Trial, lengths: Sequence[int] = (150, 31), place: _Place = (1, 4, 2), **scene: Any) -> Call:
    rows, arguments = _sharded(t, lengths, place, **scene)
    return Call(shard_lengths, num_rows=rows, **arguments)


def _candidates(
    t: Trial, lengths: Sequence[int] = (150, 31), place: _Place = (1, 4, 2), k: int = 30, **scene: Any
) -> Call:
    rows, arguments = _sharded(t, lengths, place, **scene)
    positions = garbage(t, t.integers(0, 100_000, rows, k), 0.2)
    return Call(shard_candidates, positions=positions, scores=SCORES["non_finite"](t, rows, k), **arguments)


def _shift(t: Trial, rows: int = 5, width: int = 70, dtype: torch.dtype = FP32, clean: bool = True) -> Call:
    starts, lengths = (garbage(t, t.integers(0, width + 1, rows), 0.2) for _ in range(2))
    return Call(shift_logits, logits=t.normal(rows, width).to(dtype), starts=starts, lengths=lengths, clean=clean)


for cases, builder in ((lengths_cases, partial(_lengths)), (candidates, partial(_candidates))):
    for place in ((0, 1, 1), (2, 3, 5), (7, 8, 64), (1, 2, 2**30 - 1)):
        cases.add("rank{}_of_{}/interleave{}".format(*place), SMALL, builder, place=place, rows=3)
    for kind in ("causal", "paged", "packed"):
        cases.add(f"batch/{kind}", QUICK, builder, kind=kind, rows=(3, 40), padding=2, ratio=4, max_length=20)
    promises.add_promises(
        cases,
        tiny=partial(builder, rows=(2, 1)),
        serving={"": promises.over(builder, promises.LENGTHS)},
        largest=partial(builder, **promises.WIDE),
        growing=builder,
    )
candidates.add("k/2051", QUICK, _candidates, lengths=(2051, 2052, 9000), k=2051)


@lengths_cases.define("by_heart", SMALL)
def _lengths_by_heart(t: Trial) -> None:
    batch = Batch(t.ints([0, 2, 3, 7, 12, -4, INT32_MAX]))
    got = t.run(Call(shard_lengths, batch=batch, num_rows=7, rank=1, world_size=2, interleave=2))
    compare.exact(got, t.ints([0, 0, 1, 3, 6, 0, INT32_MAX // 2]), "lengths")


for dtype in FLOATS:
    for clean in (False, True):
        shifts.add(f"{label(dtype)}/clean{clean:d}", SMALL, _shift, dtype=dtype, clean=clean)
shifts.add("several_passes", QUICK, _shift, rows=40, width=20000)
shifts.add("width/0", SMALL, _shift, width=0)
promises.add_promises(
    shifts,
    tiny=_shift,
    serving={"": partial(_shift, rows=8, width=9000)},
    largest=partial(_shift, rows=promises.MOST_ROWS),
)


@shifts.define("by_heart", SMALL)
def _shift_by_heart(t: Trial) -> None:
    logits = t.floats([[1, 2, 3, 4, 5]] * 2)
    got = t.run(Call(shift_logits, logits=logits, starts=t.ints([1, 3]), lengths=t.ints([3, 9]), clean=True))
    compare.exact(got, t.floats([[-math.inf, 1, 2, 3, 5], [-math.inf, -math.inf, 3, 1, 2]]), "logits")
