"""The oracle of `store`."""

from torch import Tensor

from sieveops._conformance.oracles.common import joined, reachable
from sieveops._conformance.oracles.stored_bytes import write_rows
from sieveops._data.cache import PagedCache


def store(cache: PagedCache, values: Tensor, slots: Tensor, *, rope: Tensor | None = None) -> None:
    """Writes the bytes that every backend must write."""
    local, values, slots, rope = reachable(cache, values, slots, rope)
    write_rows(local, joined(values, rope), slots)
    if local.device != cache.device:
        for plane, written in zip(cache.planes, local.planes, strict=True):
            plane.copy_(written)
