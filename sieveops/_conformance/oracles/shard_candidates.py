"""The oracle of `shard_candidates`."""

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import INT32_MAX, reachable, requests_and_lengths, saturated
from sieveops._data.batch import Batch


def shard_candidates(
    positions: Tensor, scores: Tensor, batch: Batch, rank: int, world_size: int, interleave: int
) -> Tensor:
    positions, scores, batch = reachable(positions, scores, batch)
    local, (_, lengths) = saturated(positions), requests_and_lengths(batch, len(positions))
    found = (local // interleave * world_size + rank) * interleave + local % interleave
    bits = scores.float().contiguous().view(torch.int32).where(lengths[:, None] > positions.shape[1], 0)
    return torch.stack([found.where((local >= 0) & (found < INT32_MAX), -1).int(), bits])
