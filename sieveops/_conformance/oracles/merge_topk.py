"""The oracle of `merge_topk`."""

from torch import Tensor

from sieveops._conformance.oracles.common import reachable, saturated
from sieveops._conformance.oracles.topk import best_k


def merge_topk(positions: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    positions, scores = (each.transpose(0, 1).flatten(1) for each in reachable(positions, scores))
    positions, order = saturated(positions).sort(1)
    return best_k(positions, scores.gather(1, order), k)
