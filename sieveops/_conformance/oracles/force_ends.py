"""The oracle of `force_ends`."""

from torch import Tensor, inf

from sieveops._conformance.oracles.topk import ends_of, offered_positions


def force_ends(
    scores: Tensor, copy: Tensor, lengths: Tensor | None, column_starts: Tensor | None, keep_first: int, keep_last: int
) -> None:
    offered = offered_positions(scores, lengths, column_starts) >= 0
    copy[offered] = scores.masked_fill(ends_of(offered, keep_first, keep_last), inf)[offered]
