"""`store`, `gather` and `quantize_query`.

A program converts a block of columns of a few rows, or their whole width if they are transformed first. All three are
bound by memory, or at decode sizes by the launch.
"""

import triton
import triton.language as tl

from sieveops._data.elements import QUERY_CODECS
from sieveops.backends.triton.lib.batch_view import Paging, Tokens, tokens_at
from sieveops.backends.triton.lib.cache_view import (
    CacheView,
    format_of,
    load_rows,
    load_scales,
    store_stored,
    view_cache,
)
from sieveops.backends.triton.lib.codec import FP32, decode, encode, pack, quantize, scale_for
from sieveops.backends.triton.lib.language import INTERPRETED, ceil_div, only_if, span, store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch, Long
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT
from sieveops.backends.triton.lib.tensor_view import (
    Strided,
    aligned,
    as_words,
    is_aligned,
    load_indices,
    row_of,
    strided,
    vectors_at,
)
from sieveops.backends.triton.lib.transforms import StepsView, Tile, apply_steps, steps_of, tile_for, view_steps
from sieveops.backends.triton.small.transforms import transform_and_quantize
from sieveops.dispatch import GatherCall, QuantizeQueryCall, StoreCall

_ROWS = tl.constexpr(256 if INTERPRETED else 8)
_HEADS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_MAX_GRID_Y = 65535


def store(call: StoreCall, device: Device) -> None:
    cache, layout, values = call.cache, call.cache.layout, call.values
    count, split = values.shape
    rope, width = (values, split) if call.rope is None else (call.rope, split + call.rope.shape[1])
    tile, steps = Tile(_ROWS.value, _COLUMNS.value, warps=4), None
    if call.norm or call.rotary or call.hadamard:
        tile, steps = tile_for(cache.dim), steps_of(width, call.norm, call.rotary, call.hadamard)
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


def quantize_query(call: QuantizeQueryCall, device: Device) -> None:
    if call.rotary or call.hadamard or call.fp4:
        transform_and_quantize(call, device)
        return
    rows, heads, dim = call.q.shape
    vectorized = dim % VECTOR_ALIGNMENT == 0 and is_aligned(call.q) and is_aligned(call.out)
    view, unit = (aligned, VECTOR_ALIGNMENT) if vectorized else (strided, 1)
    tensors = (view(call.q), strided(call.weights), view(call.out), strided(call.out_weights))
    grid = (rows * triton.cdiv(heads, _HEADS.value),)
    device.run(Launch(_quantize_kernel, grid, (*tensors, call.scale, heads, dim), (QUERY_CODECS[call.dtype], unit)))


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


@triton.jit
def _quantize_kernel(
    q: Strided,
    weights: Strided,
    out: Strided,
    out_weights: Strided,
    scale: tl.tensor,
    num_heads: tl.tensor,
    dim: tl.tensor,
    CODEC: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """The first block of columns, which is all that models have, stays in registers between the two passes."""
    head_blocks = ceil_div(num_heads, _HEADS)
    row, heads = tl.program_id(0) // head_blocks, tl.program_id(0) % head_blocks * _HEADS + tl.arange(0, _HEADS)
    live, columns = heads < num_heads, tl.arange(0, _COLUMNS)[None, :]
    dim = dim // UNIT * UNIT  # shows that the masks cut no vector
    sources, targets = vectors_at(q, row, heads)[:, None] + columns, vectors_at(out, row, heads)[:, None] + columns
    weight = widen(tl.load(row_of(weights, row) + heads, live))
    first = widen(tl.load(sources, live[:, None] & (columns < dim), other=0))
    magnitudes = tl.abs(first)
    for start in span(_COLUMNS, dim, _COLUMNS):
        x = widen(tl.load(sources + start, live[:, None] & (columns < dim - start), other=0))
        magnitudes = tl.maximum(magnitudes, tl.abs(x))
    scales = scale_for(tl.max(magnitudes, 1), CODEC, FP32)
    tl.store(targets, quantize(first, scales[:, None], CODEC), live[:, None] & (columns < dim))
    for start in span(_COLUMNS, dim, _COLUMNS):
        mask = live[:, None] & (columns < dim - start)
        tl.store(
            targets + start, quantize(widen(tl.load(sources + start, mask, other=0)), scales[:, None], CODEC), mask
        )
    tl.store(row_of(out_weights, row) + heads, (weight * scale) * scales, live)
