"""A `PagedCache` inside a kernel: reads and writes any format from its `Layout`."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops._data.cache import PagedCache
from sieveops._data.elements import Codec, Element
from sieveops._data.layout import Layout
from sieveops.backends.triton.lib.batch_view import Tokens, view_paging
from sieveops.backends.triton.lib.chips import Chip
from sieveops.backends.triton.lib.codec import decode, decode_words, elements_in, stored_type
from sieveops.backends.triton.lib.language import constant, convert, narrow, only_if, widen
from sieveops.backends.triton.lib.tensor_view import Strided, aligned, strided, vectors_at

_NATURAL_ALIGNMENT = 4
_LONGEST_RUN = 128
_SMALL_GROUP = 32


@dataclass(frozen=True)
class CacheFormat:
    """What kernels are compiled for, as their `FORMAT`. The row's width is not part of it."""

    codec: Codec
    latent: Element
    rope: Element | None
    scale: Element | None
    group: int  # values to a scale; 0 when one scale covers the row
    dense: bool  # whether elements are adjacent and aligned to their own size
    has_e4m3: bool
    words: bool  # whether scaled values are fetched by the word, since a byte would take a whole register
    run: int  # the most scaled values that are fetched together: one scale's, or those of a word of four scales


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


def format_of(cache: PagedCache, chip: Chip, *, words: bool = False) -> CacheFormat:
    """`words` needs aligned rows that are a whole number of words."""
    return _format(cache.layout, cache._alignment >= _NATURAL_ALIGNMENT, chip.has_e4m3, words)


@cache
def _format(layout: Layout, dense: bool, has_e4m3: bool, words: bool) -> CacheFormat:
    codec = constant(layout.codec)
    latent, rope, scale = (constant(field and field.element) for field in (layout.values, layout.rope, layout.scales))
    group = layout.group if layout.scales and layout.scales.count > 1 else 0
    words = (words and scale is not None) or layout.values.element.bits < 8
    run = 4 * group if words and 0 < group <= _SMALL_GROUP else group or _LONGEST_RUN
    return CacheFormat(codec, latent, rope, scale, group, dense, has_e4m3, words, run)


@triton.jit
def load_stored(
    field: Strided, pointers: tl.tensor, columns: tl.tensor, mask: tl.tensor, STORED: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    """Columns of the tokens at `pointers`, in units of the type `STORED`, and zeros where masked."""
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
def load_scales(cache: CacheView, tokens: Tokens, group: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The tokens' scales for one group, as they are stored."""
    pointers, groups = vectors_at(cache.scales, tokens.pages, tokens.offsets), tl.zeros_like(tokens.pages) + group
    return load_stored(cache.scales, pointers, groups, mask, stored_type(FORMAT.scale), FORMAT.dense)


@triton.jit
def fetch_latent(
    cache: CacheView, tokens: Tokens, start: tl.tensor, stop: tl.tensor, WIDTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """Columns `start : start + WIDTH` as they are stored, with zeros from `stop`, or from the end of its word.

    `dequantize` reads the result. Scaled values come in halves, down to single runs. A thread then holds the same few
    tokens in every run, and needs few addresses.
    """
    if FORMAT.scale is not None and FORMAT.run < WIDTH:
        left = fetch_latent(cache, tokens, start, stop, WIDTH // 2, FORMAT)
        fetched: tl.tuple = (left, fetch_latent(cache, tokens, start + WIDTH // 2, stop, WIDTH // 2, FORMAT))
    else:
        pointers = vectors_at(cache.latent, tokens.pages, tokens.offsets)[:, None]
        if FORMAT.words:
            PACKED: tl.constexpr = elements_in(32, FORMAT.latent)
            columns = (start // PACKED + tl.arange(0, WIDTH // PACKED))[None, :]
            mask = tokens.valid[:, None] & (columns < (stop + PACKED - 1) // PACKED)
            fetched = (load_stored(cache.latent, pointers, columns, mask, tl.int32, FORMAT.dense),)
        else:
            columns = (start + tl.arange(0, WIDTH))[None, :]
            mask = tokens.valid[:, None] & (columns < stop)
            fetched = (load_stored(cache.latent, pointers, columns, mask, stored_type(FORMAT.latent), FORMAT.dense),)
        if FORMAT.group and FORMAT.run > FORMAT.group:
            pointers, runs = vectors_at(cache.scales, tokens.pages, tokens.offsets), start // FORMAT.run
            mask = only_if(start < stop, tokens.valid)
            word = load_stored(cache.scales, pointers, tl.zeros_like(tokens.pages) + runs, mask, tl.int32, FORMAT.dense)
            fetched = (fetched[0], word >> (start % FORMAT.run // FORMAT.group * 8))
        elif FORMAT.scale is not None:
            group = start // FORMAT.group if FORMAT.group else 0
            fetched = (fetched[0], load_scales(cache, tokens, group, only_if(start < stop, tokens.valid), FORMAT))
    return fetched


@triton.jit
def dequantize(fetched: tl.tuple, DTYPE: tl.constexpr, WIDTH: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """`[tokens, WIDTH]` values, rounded to a float type."""
    if FORMAT.scale is None:
        rows = convert(fetched[0], DTYPE)
    elif FORMAT.run < WIDTH:
        left, right = (
            dequantize(fetched[0], DTYPE, WIDTH // 2, FORMAT),
            dequantize(fetched[1], DTYPE, WIDTH // 2, FORMAT),
        )
        rows = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], WIDTH)
    elif FORMAT.group and FORMAT.run > FORMAT.group:
        PACKED: tl.constexpr = elements_in(32, FORMAT.latent)
        shifts = (tl.arange(0, WIDTH // PACKED) // (FORMAT.group // PACKED) * 8)[None, :]
        scales = decode((fetched[1][:, None] >> shifts).to(tl.uint8), FORMAT.scale, False)
        values = decode_words(fetched[0], FORMAT.latent, FORMAT.has_e4m3)
        by_word = values.reshape(values.shape[0], WIDTH // PACKED, PACKED) * scales[:, :, None]
        rows = narrow(by_word.reshape(values.shape), DTYPE)
    else:
        scales = decode(fetched[1], FORMAT.scale, False)[:, None]
        if FORMAT.words:
            values = decode_words(fetched[0], FORMAT.latent, FORMAT.has_e4m3)
        else:
            values = decode(fetched[0], FORMAT.latent, FORMAT.has_e4m3)
        rows = narrow(values * scales, DTYPE)
    return rows


@triton.jit
def load_rope(
    cache: CacheView, tokens: Tokens, columns: tl.tensor, wanted: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    pointers, mask = (
        vectors_at(cache.rope, tokens.pages, tokens.offsets)[:, None],
        tokens.valid[:, None] & wanted[None, :],
    )
    return load_stored(cache.rope, pointers, columns[None, :], mask, stored_type(FORMAT.rope), FORMAT.dense)


@triton.jit
def load_rows(
    cache: CacheView, tokens: Tokens, start: tl.tensor, stop: tl.tensor, WIDTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Columns `start : start + WIDTH` of whole rows in fp32, with zeros from `stop`. `WIDTH` divides `start`."""
    fetched = fetch_latent(cache, tokens, start, tl.minimum(stop, cache.latent_width), WIDTH, FORMAT)
    rows = dequantize(fetched, tl.float32, WIDTH, FORMAT)
    if FORMAT.rope is not None:
        columns = start + tl.arange(0, WIDTH)
        in_rope = (columns >= cache.latent_width) & (columns < stop)
        rope = load_rope(cache, tokens, columns - cache.latent_width, in_rope, FORMAT)
        rows = tl.where(in_rope[None, :], widen(rope), rows)
    return rows
