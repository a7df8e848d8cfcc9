"""How large a row's slot is, how densely its keys are sampled, and how many rows a run takes."""

from math import ceil, sqrt
from typing import NamedTuple

MOST_K = 2560
MOST_CANDIDATES = 7680  # what a block of finish.cu holds
STATE_WORDS = 8  # for each row, beside its slot

# Between square roots of counts of samples, which deviate by a half. About one row in a million fails.
GATE_MARGIN = 2.35  # from k to the gate
_OVERFLOW_MARGIN = 2.55  # from the gate to a full list
_LEAST_STRIDE = 32  # a small workspace shrinks the lists no further than this allows
_STRIDE_STEP = 8
_WIDTH_STEP = 32  # a warp's keys, and a cache line


class Sizes(NamedTuple):
    run_rows: int
    width: int  # of a slot, in words: one for a logit, or two for a candidate
    stride: int  # the keys that a sampled one stands for; 0 if no row can be longer than its slot


def plan(rows: int, limit: int, k: int, workspace: int) -> Sizes:
    """The fewest runs that fit the workspace, and then the widest slots."""
    margins, words = GATE_MARGIN + _OVERFLOW_MARGIN, workspace // 4
    widest = min(2 * MOST_CANDIDATES, _round_up(max(limit, 1)))
    narrowest = min(_round_up(2 * (sqrt(k) + margins * sqrt(_LEAST_STRIDE)) ** 2), widest)
    runs = ceil(rows / max(words // (narrowest + STATE_WORDS), 1))
    run_rows = ceil(rows / runs)
    width = min(max((words // run_rows - STATE_WORDS) // _WIDTH_STEP * _WIDTH_STEP, narrowest), widest)
    stride = int(((sqrt(width / 2) - sqrt(k)) / margins) ** 2) // _STRIDE_STEP * _STRIDE_STEP
    return Sizes(run_rows, width, stride if limit > width else 0)


def _round_up(words: float) -> int:
    return ceil(words / _WIDTH_STEP) * _WIDTH_STEP
