"""The oracle of `to_slots`."""

from torch import Tensor

from sieveops._conformance.oracles.common import Sight, reachable, row_numbers
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache


def to_slots(positions: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
    positions, batch = reachable(positions, batch)
    return Sight(batch, cache, len(positions)).slots(row_numbers(None, positions), positions).int()
