"""Which cache formats the attention kernels can read, and the macros that make them do so."""

from typing import NamedTuple

from sieveops._data.cache import PagedCache
from sieveops._data.elements import Element, Elements
from sieveops._data.formats import FORMATS
from sieveops._data.layout import Field, Layout
from sieveops.backends.cuda import codec

VALUE_DIM = 512
TAIL_DIM = 64
# By a key's width: its values, and the part of a query that `q_rope` may hold without a copy.
WIDTHS = {160: (128, 32), 512: (VALUE_DIM, TAIL_DIM), 576: (VALUE_DIM, TAIL_DIM), 1088: (1024, 64)}

# What the kernels' widening is unrolled for: the e4m3 dimensions, the scales' element and group, and their own section.
_SCALINGS = ((VALUE_DIM, Elements.FP32, 128, 0), (VALUE_DIM - TAIL_DIM, Elements.UE8M0, 64, 8))
# The values and the scales of the records that a microscaled kernel reads, of which each cache may hold either.
_MXFP8 = (Field(Elements.E4M3, VALUE_DIM), Field(Elements.UE8M0, VALUE_DIM // 32, VALUE_DIM))
_NVFP4 = (Field(Elements.E2M1, VALUE_DIM), Field(Elements.E4M3, VALUE_DIM // 16, VALUE_DIM // 2))


class KeyLayout(NamedTuple):
    """A token's record as the kernels see it. problem.cuh explains the fields, which are its macros."""

    key_dim: int
    operand: Element
    fp8_dim: int = 0
    plain_offset: int = 0
    scale_element: Element = Elements.FP32
    scale_dim: int = VALUE_DIM
    scale_section_bytes: int = 0
    microscaled: bool = False

    @property
    def is_sliced(self) -> bool:
        """Whether `slices` serves such keys, in place of all the other designs."""
        return self.value_dim != VALUE_DIM

    @property
    def value_dim(self) -> int:
        return WIDTHS[self.key_dim][0]

    @property
    def tail_dim(self) -> int:
        return WIDTHS[self.key_dim][1]

    @property
    def widened(self) -> "KeyLayout":
        """Such keys in 16 bits."""
        return KeyLayout(self.key_dim, self.operand)

    @property
    def defines(self) -> tuple[tuple[str, int | str], ...]:
        pairs = (*self._asdict().items(), ("value_dim", self.value_dim), ("tail_dim", self.tail_dim))
        return tuple((name.upper(), each if isinstance(each, int) else codec.constant(each)) for name, each in pairs)


_MICROSCALED = KeyLayout(VALUE_DIM, Elements.BF16, VALUE_DIM, VALUE_DIM + 16, Elements.UE8M0, 32, microscaled=True)


def holds_fp4(cache: PagedCache) -> bool:
    return cache.layout.values.element == Elements.E2M1


def key_layout(layout: Layout, key_dim: int) -> KeyLayout | None:
    """None if the kernels cannot read this format. Formats that differ only past `key_dim` give the same answer."""
    values, rope, scales = layout.values, layout.rope, layout.scales
    if len(layout.planes) > 1 or values.offset:
        return None
    if scales is None:
        is_plain = values.element in (Elements.BF16, Elements.FP16) and rope is None
        return KeyLayout(key_dim, values.element) if is_plain else None
    if rope is None and (values, scales) in (_MXFP8, _NVFP4):
        return _MICROSCALED
    section_bytes = layout.planes[0].sections[1] if scales.section else 0
    plain_offset = values.num_bytes + (0 if section_bytes else scales.num_bytes)
    is_readable = (
        values.element == Elements.E4M3
        and (values.count, scales.element, layout.group, section_bytes) in _SCALINGS
        and scales.offset == (0 if section_bytes else values.num_bytes)
        and (rope is None or (rope.element, rope.count, rope.offset) == (Elements.BF16, TAIL_DIM, plain_offset))
    )
    found = KeyLayout(key_dim, Elements.BF16, values.count, plain_offset, scales.element, layout.group, section_bytes)
    return found if is_readable else None


def _served() -> dict[tuple[str, int], KeyLayout]:
    layouts = {(name, dim): spec.layout(spec.dim_for(dim)) for name, spec in FORMATS.items() for dim in WIDTHS}
    found = {key: key_layout(layout, key[1]) for key, layout in layouts.items() if key[1] in layout.widths}
    return {key: keys for key, keys in found.items() if keys}


KEY_LAYOUTS = _served()  # by format and key width
