"""`store` and `gather`.

A program converts a block of columns of a few rows, or their whole width if they are transformed first. Both are
bound by memory, or at decode sizes by the launch.
"""

import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import Paging, Tokens, tokens_at
from sieveops.backends.triton.lib.cache_view import (
    CacheView,
    format_of,
    load_rows,
    load_scales,
    store_stored,
    view_cache,
)
from sieveops.backends.triton.lib.codec import decode, encode, pack, quantize, scale_for
from sieveops.backends.triton.lib.language import INTERPRETED, ceil_div, only_if, span, store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch, Long
from sieveops.backends.triton.lib.tensor_view import (
    Strided,
    as_words,
    load_indices,
    row_of,
    strided,
    vectors_at,
)
from sieveops.backends.triton.lib.transforms import StepsView, Tile, apply_steps, steps_of, tile_for, view_steps
from sieveops.dispatch import GatherCall, StoreCall

_ROWS = tl.constexpr(256 if INTERPRETED else 8)
_COLUMNS = tl.constexpr(128)
_MAX_GRID_Y = 65535


def store(call: StoreCall, device: Device) -> None:
    cache, layout, values = call.cache, call.cache.layout, call.values
    count, split = values.shape
    rope, width = (values, split) if call.rope is None else (call.rope, split + call.rope.shape[1])
    tile, steps = Tile(_ROWS.value, _COLUMNS.value, warps=4), None
    if call.norm or call.rotary or call.hadamard:
        # Its loads are not vectorised, so a row wants many threads. The interpreter wants few programs.
        columns = tile_for(cache.dim, has_heads=False).columns
        tile = Tile(16 if INTERPRETED else 1, columns, warps=min(triton.cdiv(columns, _COLUMNS.value), 16))
        steps = steps_of(width, call.norm, call.rotary, call.hadamard)
    padding = cache.fields.values if cache.fields.padding is None else cache.fields.padding
    target = (view_cache(cache), strided(padding), cache.dim, as_words(call.slots), Long(count))
    source = (strided(values), strided(rope), split, width, view_steps(values, call.norm, call.rotary))
    group = layout.write_group if layout.codec.computes_scales else 0
    constants = (format_of(cache, device.chip), group, layout.padding is not None, steps, tile.vectors, tile.columns)
    grid = (triton.cdiv(count, tile.vectors), min(triton.cdiv(cache.dim, tile.columns), _MAX_GRID_Y))
    device.run(Launch(_store_kernel, grid, (*target, *source), constants, tile.warps))


def gather(call: GatherCall, device: Device) -> None:
    count, dim = call.out.shape
    grid = (triton.cdiv(count, _ROWS.value), min(triton.cdiv(dim, _COLUMNS.value), _MAX_GRID_Y))
    arguments = (view_cache(call.cache), dim, as_words(call.slots), Long(count), strided(call.out))
    device.run(Launch(_gather_kernel, grid, arguments, (format_of(call.cache, device.chip),)))


@triton.jit
def _locate_slots(slots: Strided, count: tl.tensor, paging: Paging, ROWS: tl.constexpr) -> tl.tuple:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    given = load_indices(slots, tl.minimum(rows, count - 1))
    valid = (rows < count) & (given >= 0) & (given < paging.num_pages * paging.page_size)
    return rows, tokens_at(paging, given.to(tl.int32), valid)


@triton.jit
def _quantize_groups(
    cache: CacheView, tokens: Tokens, start: tl.tensor, x: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Writes the scales of the columns from `start`, one for each `GROUP` or several copies, and encodes them."""
    ROWS: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = x.shape[1] // GROUP
    COVERED: tl.constexpr = FORMAT.group or GROUP  # by one stored scale
    groups = x.reshape(ROWS, GROUPS, GROUP)
    scales = scale_for(tl.max(tl.abs(groups), 2, keep_dims=True), FORMAT.codec, FORMAT.scale)
    copies = tl.broadcast_to(scales, (ROWS, GROUPS, GROUP // COVERED)).reshape(ROWS, x.shape[1] // COVERED)
    columns = (start // COVERED + tl.arange(0, x.shape[1] // COVERED))[None, :]
    mask = tokens.valid[:, None] & (columns < cache.latent_width // COVERED)
    pointers = vectors_at(cache.scales, tokens.pages, tokens.offsets)[:, None]
    store_stored(cache.scales, pointers, columns, encode(copies, FORMAT.scale), mask, FORMAT.dense)
    return quantize(groups, scales, FORMAT.codec).reshape(x.shape)


@triton.jit
def _store_columns(
    cache: CacheView,
    tokens: Tokens,
    start: tl.tensor,
    dim: tl.tensor,
    x: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Writes fp32 columns of whole rows, from `start`. `GROUP` is 0 unless the writer chooses the scales."""
    pages, offsets, live = tokens.pages, tokens.offsets, tokens.valid[:, None]
    if GROUP:
        stored = _quantize_groups(cache, tokens, start, x, FORMAT, GROUP)
    elif FORMAT.scale is not None:
        scales = decode(load_scales(cache, tokens, 0, tokens.valid, FORMAT), FORMAT.scale, False)
        stored = quantize(x, scales[:, None], FORMAT.codec)
    else:
        stored = encode(x, FORMAT.latent)
    packed = pack(stored, FORMAT.latent)
    PACKED: tl.constexpr = x.shape[1] // packed.shape[1]
    columns = (start // PACKED + tl.arange(0, packed.shape[1]))[None, :]
    latents, mask = vectors_at(cache.latent, pages, offsets)[:, None], live & (columns < cache.latent_width // PACKED)
    store_stored(cache.latent, latents, columns, packed, mask, FORMAT.dense)
    if FORMAT.rope is not None:
        columns = (start - cache.latent_width + tl.arange(0, x.shape[1]))[None, :]
        ropes = vectors_at(cache.rope, pages, offsets)[:, None]
        mask = live & (columns >= 0) & (columns < dim - cache.latent_width)
        store_stored(cache.rope, ropes, columns, encode(x, FORMAT.rope), mask, FORMAT.dense)


@triton.jit
def _store_kernel(
    cache: CacheView,
    padding: Strided,
    dim: tl.tensor,
    slots: Strided,
    count: tl.tensor,
    values: Strided,
    rope: Strided,
    split: tl.tensor,
    width: tl.tensor,
    steps: StepsView,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_PADDING: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, tokens = _locate_slots(slots, count, cache.paging, ROWS)
    rows = tl.minimum(rows, count - 1)[:, None]  # so that no load waits for the slots
    for block in span(tl.program_id(1), ceil_div(dim, COLUMNS), tl.num_programs(1)):
        columns = (block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        in_values, in_rope = columns < split, (columns >= split) & (columns < width)
        front = tl.load(row_of(values, rows) + columns, in_values, other=0)
        back = tl.load(row_of(rope, rows) + (columns - split), in_rope, other=0)
        x = tl.where(in_values, widen(front), widen(back))
        if STEPS is not None:
            x = tl.where(columns < width, apply_steps(x, rows, steps, STEPS), 0.0)
        _store_columns(cache, tokens, block * COLUMNS, dim, x, FORMAT, GROUP)
    if HAS_PADDING:
        tl.store(vectors_at(padding, tokens.pages, tokens.offsets), 0, only_if(tl.program_id(1) == 0, tokens.valid))


@triton.jit
def _gather_kernel(
    cache: CacheView, dim: tl.tensor, slots: Strided, count: tl.tensor, out: Strided, FORMAT: tl.constexpr
) -> None:
    rows, tokens = _locate_slots(slots, count, cache.paging, _ROWS)
    for block in span(tl.program_id(1), ceil_div(dim, _COLUMNS), tl.num_programs(1)):
        x = load_rows(cache, tokens, block * _COLUMNS, dim, _COLUMNS, FORMAT)
        columns = (block * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
        store_float(out.base + rows[:, None] * out.outer + columns, x, (rows < count)[:, None] & (columns < dim))
