"""The oracle of `topk`."""

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import INT32_MAX, Rows, chunks_of, reachable, row_numbers, saturated


def topk(
    scores: Tensor, k: int, *, lengths: Tensor | None = None, column_starts: Tensor | None = None, rows: Rows = None
) -> tuple[Tensor, Tensor]:
    """The positions and their scores."""
    scores, lengths, column_starts = reachable(scores, lengths, column_starts)
    chosen, columns = row_numbers(rows, scores), torch.arange(scores.shape[1], device=scores.device)
    results = []
    for part in chunks_of(len(chosen), len(columns) + k, scores.device):
        these = chosen[part]
        positions = columns.expand(len(these), len(columns))
        if column_starts is not None:
            positions = positions - saturated(column_starts)[these, None]
        limit = INT32_MAX if lengths is None else saturated(lengths)[these, None]
        results.append(best_k(positions.where(positions < limit, -1), scores[these], k))
    return torch.cat([each[0] for each in results]), torch.cat([each[1] for each in results])


def best_k(positions: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k by `topk`'s rules. Positions ascend along each row, and a negative one is no candidate."""
    pad = torch.nn.functional.pad
    scores = pad(scores.double().where((positions >= 0) & ~scores.isnan(), -inf), (0, k), value=-inf)
    best = (scores + 0.0).sort(dim=1, descending=True, stable=True).indices[:, :k]  # adding 0 turns -0.0 into 0.0
    scores = scores.gather(1, best)
    positions, order = pad(positions, (0, k)).gather(1, best).where(scores > -inf, 2**40).sort(1)
    return positions.where(positions < 2**40, -1).int(), scores.gather(1, order).float()
