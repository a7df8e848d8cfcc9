"""Every cache format, described once as data. The names and the bytes are a stored format and never change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

E4M3 = torch.float8_e4m3fn
UE8M0 = torch.uint8
BYTE = torch.uint8

E4M3_MAX = 448.0
INT8_MAX = 127.0
AMAX_FLOOR = 1e-4


@dataclass(frozen=True)
class Plane:
    """One tensor of a cache.

    `sections` holds a token's width in each section of a page, in elements of `dtype`. A page with several sections
    is planar: it holds every token's first section, then every token's second.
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

    dtype: torch.dtype
    count: int
    offset: int = 0
    plane: int = 0
    section: int = 0


@dataclass(frozen=True)
class Layout:
    """A format at one row width. A row is `values` times `scales`, followed by `rope`.

    A scale covers `group` values. Writers compute one per `write_group` values, by `scale_rule`: "pow2" is the
    smallest power of two at least max(amax, 1e-4) / 448, "absmax" is max(amax, 1e-4) / 127 in the scale's type, and
    "fixed" is one scale for the whole cache, set by the caller. Scales of dtype uint8 are ue8m0.
    """

    planes: tuple[Plane, ...]
    values: Field
    rope: Field | None = None
    scales: Field | None = None
    padding: Field | None = None
    scale_rule: Literal["none", "fixed", "pow2", "absmax"] = "none"
    group: int = 0
    write_group: int = 0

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
    """A named family of layouts. `dims` lists its row widths, the default first; empty means any."""

    dims: tuple[int, ...]
    layout: Callable[[int], Layout]


def _bytes(*sections: int) -> tuple[Plane, ...]:
    return (Plane("bytes", BYTE, sections),)


def _plain(dtype: torch.dtype) -> Format:
    return Format((), lambda dim: Layout((Plane("values", dtype, (dim,)),), Field(dtype, dim)))


def _split(dtype: torch.dtype) -> Format:
    planes = (Plane("latent", dtype, (512,)), Plane("rope", dtype, (64,)))
    return _fixed(Layout(planes, Field(dtype, 512), rope=Field(dtype, 64, plane=1)))


def _fixed(layout: Layout) -> Format:
    return Format((layout.dim,), lambda _: layout)


def _scaled(
    planes: tuple[Plane, ...],
    values: Field,
    scales: Field,
    rope: Field | None = None,
    *,
    padding: Field | None = None,
    write_group: int = 0,
) -> Layout:
    group = values.count // scales.count
    rule: Literal["pow2", "absmax"] = "pow2" if values.dtype == E4M3 else "absmax"
    return Layout(planes, values, rope, scales, padding, rule, group, write_group or group)


def _fp8(dim: int) -> Layout:
    planes = (Plane("values", BYTE, (dim,)), Plane("scale", torch.float32, (1,)))
    return Layout(planes, Field(E4M3, dim), None, Field(torch.float32, 1, plane=1), None, "fixed", dim, dim)


def _fp8_index(dim: int) -> Layout:
    return _scaled(_bytes(dim, 4), Field(E4M3, dim), Field(torch.float32, 1, section=1))


def _index_split(dtype: torch.dtype, scale_dtype: torch.dtype, dim: int) -> Layout:
    planes = (Plane("values", BYTE, (dim,)), Plane("scales", scale_dtype, (1,)))
    return _scaled(planes, Field(dtype, dim), Field(scale_dtype, 1, plane=1))


def _ascend_mla(dtype: torch.dtype) -> Format:
    return _fixed(_scaled(_bytes(656), Field(dtype, 512), Field(torch.float32, 4, 640), Field(torch.bfloat16, 64, 512)))


FORMATS: dict[str, Format] = {
    "bf16": _plain(torch.bfloat16),
    "fp16": _plain(torch.float16),
    "fp32": _plain(torch.float32),
    "bf16_split": _split(torch.bfloat16),
    "fp16_split": _split(torch.float16),
    "fp8": Format((), _fp8),
    "fp8_ds_mla": _fixed(
        _scaled(_bytes(656), Field(E4M3, 512), Field(torch.float32, 4, 512), Field(torch.bfloat16, 64, 528))
    ),
    "fp8_ds_mla_nope": _fixed(_scaled(_bytes(528), Field(E4M3, 512), Field(torch.float32, 4, 512))),
    "fp8_ds_v4": _fixed(
        _scaled(
            _bytes(576, 8),
            Field(E4M3, 448),
            Field(UE8M0, 7, section=1),
            Field(torch.bfloat16, 64, 448),
            padding=Field(BYTE, 1, 7, section=1),
        )
    ),
    "fp8_ascend_mla": _ascend_mla(E4M3),
    "int8_ascend_mla": _ascend_mla(torch.int8),
    "fp8_index": Format((128, 64, 32), _fp8_index),
    "fp8_index_ue8m0": _fixed(_scaled(_bytes(128, 4), Field(E4M3, 128), Field(UE8M0, 4, section=1), write_group=128)),
    "fp8_index_split": Format((128, 64, 32), lambda dim: _index_split(E4M3, torch.float32, dim)),
    "int8_index_split": _fixed(_index_split(torch.int8, torch.float16, 128)),
}


def find_format(name: str) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"format must be a format's name, such as 'fp8_ds_mla', got {type(name).__name__}")
    if name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {name!r}")
    return FORMATS[name]
