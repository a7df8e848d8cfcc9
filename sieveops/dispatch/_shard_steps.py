"""Two small steps of `dcp` that the backend which runs `localize` may also offer, as methods of these names.

They are not ops, because they mean nothing outside `dcp`, which has a PyTorch form of each. The promises of
`_calls.py` hold.
"""

from dataclasses import dataclass

from torch import Tensor

from sieveops._batch import Batch


@dataclass(slots=True)
class ShardLengthsCall:
    """`shard_lengths`: how many of the positions that each row sees lie on this rank."""

    batch: Batch
    rank: int
    world_size: int
    interleave: int
    out: Tensor  # [T]


@dataclass(slots=True)
class ShardCandidatesCall:
    """`shard_candidates`: packs a rank's picks as global positions and score bits. A short row's scores become 0."""

    positions: Tensor  # local, contiguous [T, k]
    scores: Tensor  # contiguous [T, k]
    batch: Batch
    rank: int
    world_size: int
    interleave: int
    out: Tensor  # contiguous [2, T, k]
