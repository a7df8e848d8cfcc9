"""The oracle of `indexer_scores_backward`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.picked import (
    SUM_MARGIN,
    Bounded,
    KeyGradients,
    as_operand,
    hold,
    joined,
    runs_of_picks,
    times,
)


def indexer_scores_backward(
    q: Tensor, weights: Tensor, keys: Tensor, indices: Tensor, grad_scores: Tensor
) -> tuple[Bounded, Bounded, Bounded]:
    q, weights, keys, indices, grad_scores = reachable(q, weights, keys, indices, grad_scores)
    grad_q, grad_weights, grad_keys = [], [], KeyGradients(keys)
    for picks in runs_of_picks(q, keys, indices):
        grads, rectified = grad_scores[picks.rows, None].double().where(picks.valid, 0), picks.dots.relu()
        margins = (grads.abs() * (picks.errors + SUM_MARGIN * rectified)).sum(2)
        grad_weights.append(Bounded((grads * rectified).sum(2), margins))
        if_positive = grads * weights[picks.rows, :, None].double()
        either_side = picks.dots.abs() < picks.errors  # of the ReLU's corner
        grad_dots = as_operand(if_positive * (picks.dots > 0), if_positive.abs() * either_side, picks.valid, q.dtype)
        grad_q.append(times(grad_dots, picks.keys))
        grad_keys.add(picks, times(grad_dots, picks.q, transposed=True))
    return joined(grad_q), joined(grad_weights), grad_keys.total()


def rule(got: Sequence[Tensor], want: Sequence[Bounded], given: dict[str, Any]) -> float:
    grad_q = hold(got[0], want[0], "q's gradient", given["q"].dtype)
    return max(grad_q, hold(got[1], want[1], "the weights' gradient"), hold(got[2], want[2], "the keys' gradient"))
