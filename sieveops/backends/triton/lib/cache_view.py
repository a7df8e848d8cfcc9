"""A `PagedCache` inside a kernel: reads and writes any format from its `Layout`."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops._data.cache import PagedCache
from sieveops._data.layout import Layout
from sieveops.backends.triton.lib.batch_view import Tokens, view_paging
from sieveops.backends.triton.lib.chips import Chip
from sieveops.backends.triton.lib.language import DTYPES, E4M3, convert, decode, decode_words, narrow, only_if, widen
from sieveops.backends.triton.lib.launch import Strided, aligned, strided

_NATURAL_ALIGNMENT = 4
_LONGEST_RUN = tl.constexpr(128)


@dataclass(frozen=True)
class Codec:
    """What kernels are compiled for. The row's width is not part of it."""

    latent: Any
    rope: Any
    scale: Any
    group: int  # values to a scale; 0 when one scale covers the row
    dense: bool  # whether elements are adjacent and aligned to their own size
    has_e4m3: bool
    words: bool  # whether 8-bit values are fetched four to a word, since a byte would take a whole register


class CacheView(NamedTuple):
    """A row is `latent_width` scaled values, then its rope. A field that is absent is stood in for by the latent."""

    latent: Any
    rope: Any
    scales: Any
    paging: Any
    latent_width: Any


def view_cache(cache: PagedCache, *, vectorized: bool = False) -> CacheView:
    """`vectorized` needs a cache of `VECTOR_ALIGNMENT`."""
    latent, rope, scales, _ = cache.fields
    view = aligned if vectorized else strided
    return CacheView(
        view(latent),
        view(latent if rope is None else rope),
        strided(latent if scales is None else scales),
        view_paging(cache),
        cache.layout.values.count,
    )


def codec_of(cache: PagedCache, chip: Chip, *, words: bool = False) -> Codec:
    """`words` needs aligned rows whose width is a multiple of 4."""
    return _codec(cache.layout, cache._alignment >= _NATURAL_ALIGNMENT, chip.has_e4m3, words)


@cache
def _codec(layout: Layout, dense: bool, has_e4m3: bool, words: bool) -> Codec:
    rope, scale = (field and DTYPES[field.dtype] for field in (layout.rope, layout.scales))
    group = layout.group if layout.scales and layout.scales.count > 1 else 0
    return Codec(DTYPES[layout.values.dtype], rope, scale, group, dense, has_e4m3, words and scale is not None)


@triton.jit
def records(field: Strided, pages: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return field.base + (pages.to(tl.int64) * field.outer + offsets.to(tl.int64) * field.inner)


@triton.jit
def load_stored(
    field: Strided, pointers: tl.tensor, columns: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    """Elements of the `records` at `pointers`, and zeros where masked."""
    STORED: tl.constexpr = tl.uint8 if DTYPE == E4M3 else DTYPE
    PARTS: tl.constexpr = STORED.primitive_bitwidth // field.base.dtype.element_ty.primitive_bitwidth
    if DENSE:
        stored = tl.load(pointers.to(tl.pointer_type(STORED)) + columns, mask, other=0)
    elif PARTS == 1:
        stored = tl.load(pointers + columns.to(tl.int64) * field.step, mask, other=0).to(STORED, bitcast=True)
    else:
        bits: tl.tensor = 0
        for part in tl.static_range(PARTS):
            byte = tl.load(pointers + (columns.to(tl.int64) * PARTS + part) * field.step, mask, other=0)
            bits = bits | (byte.to(tl.int32) << (8 * part))
        stored = bits.to(tl.int16 if PARTS == 2 else tl.int32).to(STORED, bitcast=True)
    return stored


@triton.jit
def store_stored(
    field: Strided, pointers: tl.tensor, columns: tl.tensor, stored: tl.tensor, mask: tl.tensor, DENSE: tl.constexpr
) -> None:
    UNIT: tl.constexpr = field.base.dtype.element_ty
    PARTS: tl.constexpr = stored.dtype.primitive_bitwidth // UNIT.primitive_bitwidth
    if DENSE:
        tl.store(pointers.to(tl.pointer_type(stored.dtype)) + columns, stored, mask)
    elif PARTS == 1:
        tl.store(pointers + columns.to(tl.int64) * field.step, stored.to(UNIT, bitcast=True), mask)
    else:
        bits = stored.to(tl.int16 if PARTS == 2 else tl.int32, bitcast=True)
        for part in tl.static_range(PARTS):
            byte = (bits >> (8 * part)).to(tl.uint8)
            tl.store(pointers + (columns.to(tl.int64) * PARTS + part) * field.step, byte, mask)


@triton.jit
def load_scales(cache: CacheView, tokens: Tokens, group: tl.tensor, mask: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """The tokens' scales for one group, as they are stored."""
    pointers, groups = records(cache.scales, tokens.pages, tokens.offsets), tl.zeros_like(tokens.pages) + group
    return load_stored(cache.scales, pointers, groups, mask, CODEC.scale, CODEC.dense)


@triton.jit
def fetch_latent(
    cache: CacheView, tokens: Tokens, start: tl.tensor, stop: tl.tensor, WIDTH: tl.constexpr, CODEC: tl.constexpr
) -> tl.tuple:
    """Columns `start : start + WIDTH` as they are stored, with zeros from `stop`. `dequantize` reads the result.

    Scaled values come in halves, down to runs of one scale. A thread then holds the same few tokens in every run, and
    needs few addresses.
    """
    if CODEC.scale is not None and (CODEC.group or _LONGEST_RUN) < WIDTH:
        left = fetch_latent(cache, tokens, start, stop, WIDTH // 2, CODEC)
        fetched: tl.tuple = (left, fetch_latent(cache, tokens, start + WIDTH // 2, stop, WIDTH // 2, CODEC))
    else:
        pointers = records(cache.latent, tokens.pages, tokens.offsets)[:, None]
        if CODEC.words:
            columns = (start // 4 + tl.arange(0, WIDTH // 4))[None, :]
            mask = tokens.seen[:, None] & (columns < stop // 4)
            fetched = (load_stored(cache.latent, pointers, columns, mask, tl.int32, True),)
        else:
            columns = (start + tl.arange(0, WIDTH))[None, :]
            mask = tokens.seen[:, None] & (columns < stop)
            fetched = (load_stored(cache.latent, pointers, columns, mask, CODEC.latent, CODEC.dense),)
        if CODEC.scale is not None:
            group = start // CODEC.group if CODEC.group else 0
            fetched = (fetched[0], load_scales(cache, tokens, group, only_if(start < stop, tokens.seen), CODEC))
    return fetched


@triton.jit
def dequantize(fetched: tl.tuple, DTYPE: tl.constexpr, WIDTH: tl.constexpr, CODEC: tl.constexpr) -> tl.tensor:
    """`[tokens, WIDTH]` values, rounded to a float type."""
    if CODEC.scale is None:
        rows = convert(fetched[0], DTYPE)
    elif (CODEC.group or _LONGEST_RUN) < WIDTH:
        left, right = dequantize(fetched[0], DTYPE, WIDTH // 2, CODEC), dequantize(fetched[1], DTYPE, WIDTH // 2, CODEC)
        rows = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], WIDTH)
    else:
        scales = decode(fetched[1], CODEC.scale, False)[:, None]
        if CODEC.words:
            values = decode_words(fetched[0], CODEC.latent, CODEC.has_e4m3)
        else:
            values = decode(fetched[0], CODEC.latent, CODEC.has_e4m3)
        rows = narrow(values * scales, DTYPE)
    return rows


@triton.jit
def load_rope(
    cache: CacheView, tokens: Tokens, columns: tl.tensor, wanted: tl.tensor, CODEC: tl.constexpr
) -> tl.tensor:
    pointers, mask = records(cache.rope, tokens.pages, tokens.offsets)[:, None], tokens.seen[:, None] & wanted[None, :]
    return load_stored(cache.rope, pointers, columns[None, :], mask, CODEC.rope, CODEC.dense)


@triton.jit
def load_rows(
    cache: CacheView, tokens: Tokens, start: tl.tensor, stop: tl.tensor, WIDTH: tl.constexpr, CODEC: tl.constexpr
) -> tl.tensor:
    """Columns `start : start + WIDTH` of whole rows in fp32, with zeros from `stop`. `WIDTH` divides `start`."""
    fetched = fetch_latent(cache, tokens, start, tl.minimum(stop, cache.latent_width), WIDTH, CODEC)
    rows = dequantize(fetched, tl.float32, WIDTH, CODEC)
    if CODEC.rope is not None:
        columns = start + tl.arange(0, WIDTH)
        in_rope = (columns >= cache.latent_width) & (columns < stop)
        rope = load_rope(cache, tokens, columns - cache.latent_width, in_rope, CODEC)
        rows = tl.where(in_rope[None, :], widen(rope), rows)
    return rows
