"""The oracle of `topk`."""

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import INT32_MAX, Rows, chunks_of, reachable, row_numbers, saturated


def topk(
    scores: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    column_starts: Tensor | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
    rows: Rows = None,
) -> tuple[Tensor, Tensor]:
    """The positions and their scores."""
    scores, lengths, column_starts = reachable(scores, lengths, column_starts)
    chosen, results = row_numbers(rows, scores), []
    for part in chunks_of(len(chosen), scores.shape[1] + k, scores.device):
        these, *window = (None if each is None else each[chosen[part]] for each in (scores, lengths, column_starts))
        assert these is not None
        positions = offered_positions(these, *window)
        if keep_first or keep_last:
            these = these.masked_fill(ends_of(positions >= 0, keep_first, keep_last), inf)
        results.append(best_k(positions, these, k))
    return torch.cat([each[0] for each in results]), torch.cat([each[1] for each in results])


def offered_positions(scores: Tensor, lengths: Tensor | None, column_starts: Tensor | None) -> Tensor:
    """Each cell's position, which is negative where its row does not offer it."""
    positions = torch.arange(scores.shape[1], device=scores.device).expand(scores.shape)
    if column_starts is not None:
        positions = positions - saturated(column_starts)[:, None]
    return positions.where(positions < (INT32_MAX if lengths is None else saturated(lengths)[:, None]), -1)


def ends_of(offered: Tensor, first: int, last: int) -> Tensor:
    """The first and last so many true cells of each row."""
    ranks = offered.cumsum(1)
    return offered & ((ranks <= first) | (ranks > offered.sum(1, keepdim=True) - last))


def best_k(positions: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k by `topk`'s rules. Positions ascend along each row, and a negative one is no candidate."""
    pad = torch.nn.functional.pad
    scores = pad(scores.double().where((positions >= 0) & ~scores.isnan(), -inf), (0, k), value=-inf)
    best = (scores + 0.0).sort(dim=1, descending=True, stable=True).indices[:, :k]  # adding 0 turns -0.0 into 0.0
    scores = scores.gather(1, best)
    positions, order = pad(positions, (0, k)).gather(1, best).where(scores > -inf, 2**40).sort(1)
    return positions.where(positions < 2**40, -1).int(), scores.gather(1, order).float()
