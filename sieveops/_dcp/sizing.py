"""How much memory a token takes on one rank."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from math import ceil

from sieveops._data import checks as check
from sieveops._data.cache import PagedCache


@dataclass(frozen=True)
class CacheSpec:
    """A cache that a model keeps in each of `layers` layers.

    Args:
        dim: the row width, for formats of more than one.
        compress_ratio: how many tokens share one entry.
        replicated: whether every rank holds all of it, as it does for a draft that is not sharded.
    """

    format: str
    layers: int = 1
    _: KW_ONLY
    dim: int | None = None
    compress_ratio: int = 1
    replicated: bool = False

    def __post_init__(self) -> None:
        check.integer("layers", self.layers, 0)
        check.integer("compress_ratio", self.compress_ratio, 1)
        self._bytes_per_token()

    def _bytes_per_token(self) -> Fraction:
        layout = PagedCache.zeros(self.format, 0, 1, dim=self.dim, device="meta").layout
        return Fraction(layout.bytes_per_token * self.layers, self.compress_ratio)


def bytes_per_token(caches: Iterable[CacheSpec], world_size: int) -> int:
    """The bytes that one rank needs for each token that it owns, rounded up.

    A rank with M bytes for these caches owns `M // bytes_per_token` tokens, and the group holds `world_size` times as
    many. So a sharded cache is charged once, and a replicated one, which also holds the other ranks' tokens,
    `world_size` times.
    """
    world_size = check.integer("world_size", world_size, 1)
    total = Fraction()
    for index, cache in enumerate(caches):
        if not isinstance(cache, CacheSpec):
            raise TypeError(f"caches[{index}] must be a dcp.CacheSpec, got {type(cache).__name__}")
        total += cache._bytes_per_token() * (world_size if cache.replicated else 1)
    return ceil(total)
