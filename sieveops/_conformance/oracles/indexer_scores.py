"""The oracle of `indexer_scores`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, inf

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.picked import (
    SUM_MARGIN,
    Bounded,
    hold,
    joined,
    runs_of_picks,
)


def indexer_scores(q: Tensor, weights: Tensor, keys: Tensor, indices: Tensor) -> Bounded:
    q, weights, keys, indices = reachable(q, weights, keys, indices)
    parts = []
    for picks in runs_of_picks(q, keys, indices):
        weight, rectified = weights[picks.rows, None].double(), picks.dots.relu()
        margins = weight.abs() @ (picks.errors + SUM_MARGIN * rectified)
        parts.append(Bounded((weight @ rectified).where(picks.valid, -inf)[:, 0], margins[:, 0]))
    return joined(parts)


def rule(got: Sequence[Tensor], want: Bounded, given: dict[str, Any]) -> float:
    return hold(got[0], want, "scores")
