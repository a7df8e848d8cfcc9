"""The oracle of `shard_lengths`."""

from torch import Tensor

from sieveops._conformance.oracles.common import reachable, requests_and_lengths
from sieveops._data.batch import Batch


def shard_lengths(batch: Batch, num_rows: int, rank: int, world_size: int, interleave: int) -> Tensor:
    _, lengths = requests_and_lengths(reachable(batch)[0], num_rows)
    whole_blocks = lengths // interleave
    owned_blocks = (whole_blocks + world_size - 1 - rank) // world_size
    return (owned_blocks * interleave + lengths % interleave * (whole_blocks % world_size == rank)).int()
