"""`Shard`: which tokens one rank holds, and where."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data import sharding
from sieveops._data.batch import Batch
from sieveops._data.tensors import as_int32
from sieveops._ops.localize import localize
from sieveops._ops.shard_lengths import shard_lengths


@dataclass(frozen=True)
class Shard:
    """One rank's share of every request: position p lives on rank `(p // interleave) % world_size`.

    A rank keeps its tokens in order and without gaps, so its j-th token has local position j. The methods take int32
    or int64 tensors, and return int32.
    """

    rank: int
    world_size: int
    interleave: int = 1

    def __post_init__(self) -> None:
        for name, value in zip(("rank", "world_size", "interleave"), sharding.checked_placement(self), strict=True):
            object.__setattr__(self, name, value)

    def local_length(self, length: int) -> int:
        """`local_lengths` of one host-side length, for allocating pages."""
        return sharding.local_length(self, check.integer("length", length, 0))

    def local_lengths(self, lengths: Tensor) -> Tensor:
        """How many of the positions below each global length this rank owns. A negative length counts as 0."""
        return sharding.local_lengths(self, _indices("lengths", lengths).clamp(min=0))

    def to_local(self, positions: Tensor) -> Tensor:
        """Global positions as local ones, and -1 where a position is negative, past int32 or another rank's."""
        narrow = _indices("positions", positions)
        offsets = narrow % self._round - self._first
        owned = (narrow >= 0) & (narrow == positions) & (offsets >= 0) & (offsets < self.interleave)
        return torch.where(owned, narrow // self._round * self.interleave + offsets, -1)

    def to_global(self, local_positions: Tensor) -> Tensor:
        """Local positions as global ones, and -1 where one is negative or its result would not fit int32."""
        return sharding.global_positions(self, _indices("local_positions", local_positions))

    def local_batch(self, batch: Batch, num_rows: int, *, backend: str | None = None) -> Batch:
        """What each row sees of this rank's cache, given global lengths and this rank's block table.

        Its lengths are computed now, row by row, so call it inside a captured graph and not before.
        """
        lengths = shard_lengths(batch, num_rows, self.rank, self.world_size, self.interleave, backend=backend)
        max_length = None if batch.max_length is None else self.local_length(batch.max_length)
        return Batch(
            lengths, batch.block_table, cu_seqlens_q=batch.cu_seqlens_q, starts=batch.starts, max_length=max_length
        )

    def localize(self, positions: Tensor, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
        """The owned ones of global `positions [T, K]` as local positions, in order, then -1; and their counts `[T]`."""
        return localize(positions, self.rank, self.world_size, self.interleave, backend=backend)

    @property
    def _round(self) -> int:
        return self.world_size * self.interleave

    @property
    def _first(self) -> int:
        return self.rank * self.interleave


def _indices(name: str, tensor: Tensor) -> Tensor:
    check.tensor(name, tensor, None, check.INDICES)
    return tensor if tensor.dtype == torch.int32 else as_int32(tensor)
