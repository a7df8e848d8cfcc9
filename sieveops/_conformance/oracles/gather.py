"""The oracle of `gather`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.rules import exact
from sieveops._conformance.oracles.stored_bytes import read_rows
from sieveops._data.cache import PagedCache


def gather(cache: PagedCache, slots: Tensor) -> Tensor:
    """The stored values, unrounded."""
    return read_rows(*reachable(cache, slots))


def rule(got: Sequence[Tensor], want: Tensor, given: dict[str, Any]) -> None:
    exact(got[0], want.float().to(given["dtype"]), "values")
