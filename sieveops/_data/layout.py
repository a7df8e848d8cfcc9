"""The terms in which a cache format is described."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from sieveops._data.elements import E4M3, Codec, Element


@dataclass(frozen=True)
class Plane:
    """One tensor of a cache.

    `sections` holds a token's width in each section of a page, in units of `dtype`. A page with several sections is
    planar: it holds every token's first section, then every token's second.
    """

    name: str
    dtype: torch.dtype
    sections: tuple[int, ...]

    @property
    def width(self) -> int:
        return sum(self.sections)


@dataclass(frozen=True)
class Field:
    """`count` adjacent elements of each token, `offset` bytes into its record in one section of one plane."""

    element: Element
    count: int
    offset: int = 0
    plane: int = 0
    section: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.element.dtype

    @property
    def num_bytes(self) -> int:
        return self.count * self.element.bits // 8


@dataclass(frozen=True)
class Layout:
    """A format at one row width. A row is `values` times `scales`, followed by `rope`.

    A scale covers `group` values. Writers compute one per `write_group` values, by the `codec`'s rule.
    """

    planes: tuple[Plane, ...]
    codec: Codec
    values: Field
    rope: Field | None = None
    scales: Field | None = None
    padding: Field | None = None
    group: int = 0
    write_group: int = 0

    @property
    def scale_rule(self) -> str:
        return self.codec.rule

    @property
    def elements(self) -> frozenset[str]:
        """The names of all that a reader must decode."""
        return frozenset(field.element.name for field in (self.values, self.rope, self.scales) if field)

    @property
    def query_dtype(self) -> torch.dtype:
        """That of the index queries that go with such keys: their own, or fp8 where PyTorch has none for them."""
        return self.values.dtype if self.values.element.bits >= 8 else E4M3

    @property
    def dim(self) -> int:
        return self.values.count + (self.rope.count if self.rope else 0)

    @property
    def planar(self) -> bool:
        return len(self.planes[0].sections) > 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The row widths that may be stored or queried: a rope-free model may leave out the rope after 512 values."""
        return (self.dim, 512) if self.rope and self.values.count == 512 else (self.dim,)

    @property
    def token_planes(self) -> tuple[Plane, ...]:
        """The planes that grow with the number of tokens."""
        return self.planes[:1] if self.scale_rule == "fixed" else self.planes

    @property
    def bytes_per_token(self) -> int:
        return sum(plane.width * plane.dtype.itemsize for plane in self.token_planes)


@dataclass(frozen=True)
class Format:
    """A named family of layouts.

    Attributes:
        role: what it is made to hold: attention's rows ("kv"), the indexer's keys ("index"), or "any".
        dims: its row widths, the default first; empty means any.
    """

    role: Literal["kv", "index", "any"]
    dims: tuple[int, ...]
    layout: Callable[[int], Layout]

    def dim_for(self, width: int) -> int:
        """The `dim` of a cache that is to hold rows of this width: wider where it has a rope that they leave out."""
        return self.dims[0] if self.dims and width in self.layout(self.dims[0]).widths else width

    def holds(self, width: int) -> bool:
        return not self.dims or self.dim_for(width) in self.dims
