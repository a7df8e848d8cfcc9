"""The keys of one cache that attention's rows attend to."""

from typing import NamedTuple

from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache


class KeySource(NamedTuple):
    cache: PagedCache
    indices: Tensor | None
    counts: Tensor | None
    batch: Batch | None
