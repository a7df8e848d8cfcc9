"""`store`, `gather` and `quantize_query`.

A program converts a few rows; in a cache, just one scale group of them. All three are bound by memory, or at decode
sizes by the launch.
"""

import torch
import triton
import triton.language as tl

from sieveops._data.elements import QUERY_CODECS
from sieveops.backends.triton.lib.batch_view import Paging, tokens_at
from sieveops.backends.triton.lib.cache_view import (
    CacheView,
    format_of,
    load_rows,
    load_scales,
    store_stored,
    view_cache,
)
from sieveops.backends.triton.lib.codec import FP32, decode, element_of, encode, scale_for
from sieveops.backends.triton.lib.language import INTERPRETED, ceil_div, only_if, span, store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch, Long
from sieveops.backends.triton.lib.tensor_view import Strided, strided, vectors_at
from sieveops.dispatch import GatherCall, QuantizeQueryCall, StoreCall

_ROWS = tl.constexpr(256 if INTERPRETED else 8)
_COLUMNS = tl.constexpr(128)
_MAX_GRID_Y = 65535


def store(call: StoreCall, device: Device) -> None:
    cache, layout, values = call.cache, call.cache.layout, call.values
    count, split = values.shape
    rope, width = (values, split) if call.rope is None else (call.rope, split + call.rope.shape[1])
    computes_scales = layout.codec.computes_scales
    group = layout.write_group if computes_scales else _COLUMNS.value
    padding = cache.fields.values if cache.fields.padding is None else cache.fields.padding
    arguments = (view_cache(cache), strided(padding), cache.dim, strided(values), strided(rope), split, width)
    constants = (format_of(cache, device.chip), group, computes_scales, layout.padding is not None)
    grid = (triton.cdiv(count, _ROWS.value), min(triton.cdiv(cache.dim, group), _MAX_GRID_Y))
    device.run(Launch(_store_kernel, grid, (*arguments, _as_words(call.slots), Long(count)), constants))


def gather(call: GatherCall, device: Device) -> None:
    count, dim = call.out.shape
    grid = (triton.cdiv(count, _ROWS.value), min(triton.cdiv(dim, _COLUMNS.value), _MAX_GRID_Y))
    arguments = (view_cache(call.cache), dim, _as_words(call.slots), Long(count), strided(call.out))
    device.run(Launch(_gather_kernel, grid, arguments, (format_of(call.cache, device.chip),)))


def quantize_query(call: QuantizeQueryCall, device: Device) -> None:
    rows, heads, dim = call.q.shape
    tensors = map(strided, (call.q, call.weights, call.out, call.out_weights))
    grid = (triton.cdiv(rows * heads, _ROWS.value),)
    device.run(Launch(_quantize_kernel, grid, (*tensors, call.scale, rows, heads, dim), (QUERY_CODECS[call.dtype],)))


def _as_words(slots: torch.Tensor) -> Strided:
    """int32 or int64 slots as rows of one or two words, so that both share a kernel."""
    words = slots.itemsize // 4
    return Strided(slots.as_strided(slots.shape, (1,)).view(torch.int32), words, 0, 0)


@triton.jit
def _locate_slots(slots: Strided, count: tl.tensor, paging: Paging) -> tl.tuple:
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    words = slots.base + rows * slots.outer
    low = tl.load(words, rows < count, other=-1)
    high = tl.load(words + 1, only_if(slots.outer == 2, rows < count), other=0)
    return rows, tokens_at(paging, low, (high == 0) & (low >= 0) & (low < paging.num_pages * paging.page_size))


@triton.jit
def _store_kernel(
    cache: CacheView,
    padding: Strided,
    dim: tl.tensor,
    values: Strided,
    rope: Strided,
    split: tl.tensor,
    width: tl.tensor,
    slots: Strided,
    count: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    COMPUTES_SCALES: tl.constexpr,
    HAS_PADDING: tl.constexpr,
) -> None:
    rows, tokens = _locate_slots(slots, count, cache.paging)
    pages, offsets, live = tokens.pages, tokens.offsets, tokens.valid[:, None]
    for group in span(tl.program_id(1), ceil_div(dim, GROUP), tl.num_programs(1)):
        columns = (group * GROUP + tl.arange(0, GROUP))[None, :]
        in_values, in_rope = columns < split, (columns >= split) & (columns < width)
        front = tl.load(values.base + rows[:, None] * values.outer + columns, live & in_values, other=0)
        back = tl.load(rope.base + rows[:, None] * rope.outer + (columns - split), live & in_rope, other=0)
        x = tl.where(in_values, widen(front), widen(back))
        if group * GROUP < cache.latent_width:
            if COMPUTES_SCALES:
                scales = scale_for(tl.max(tl.abs(x), 1), FORMAT.codec, FORMAT.scale)[:, None]
                COPIES: tl.constexpr = GROUP // FORMAT.group if FORMAT.group else 1
                copies = group * COPIES + tl.arange(0, COPIES)[None, :]
                scaled = vectors_at(cache.scales, pages, offsets)[:, None]
                store_stored(cache.scales, scaled, copies, encode(scales, FORMAT.scale), live, FORMAT.dense)
                x = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
            elif FORMAT.scale is not None:
                scales = decode(load_scales(cache, tokens, 0, tokens.valid, FORMAT), FORMAT.scale, False)[:, None]
                x = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
            latents, mask = vectors_at(cache.latent, pages, offsets)[:, None], live & (columns < cache.latent_width)
            store_stored(cache.latent, latents, columns, encode(x, FORMAT.latent), mask, FORMAT.dense)
        elif FORMAT.rope is not None:
            ropes, columns = vectors_at(cache.rope, pages, offsets)[:, None], columns - cache.latent_width
            inside = live & (columns < dim - cache.latent_width)
            store_stored(cache.rope, ropes, columns, encode(x, FORMAT.rope), inside, FORMAT.dense)
    if HAS_PADDING:
        tl.store(vectors_at(padding, pages, offsets)[:, None], 0, only_if(tl.program_id(1) == 0, live))


@triton.jit
def _gather_kernel(
    cache: CacheView, dim: tl.tensor, slots: Strided, count: tl.tensor, out: Strided, FORMAT: tl.constexpr
) -> None:
    rows, tokens = _locate_slots(slots, count, cache.paging)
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
    num_rows: tl.tensor,
    num_heads: tl.tensor,
    dim: tl.tensor,
    CODEC: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    rows, heads = pairs // num_heads, pairs % num_heads
    live = rows < num_rows
    sources, targets = vectors_at(q, rows, heads)[:, None], vectors_at(out, rows, heads)[:, None]
    amax = tl.zeros((_ROWS,), tl.float32)
    for block in span(0, ceil_div(dim, _COLUMNS)):
        columns = (block * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
        x = widen(tl.load(sources + columns, live[:, None] & (columns < dim), other=0))
        amax = tl.maximum(amax, tl.max(tl.abs(x), 1))
    scales = scale_for(amax, CODEC, FP32)
    for block in span(0, ceil_div(dim, _COLUMNS)):
        columns = (block * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
        mask = live[:, None] & (columns < dim)
        x = widen(tl.load(sources + columns, mask, other=0))
        tl.store(
            targets + columns, encode(tl.div_rn(x, tl.broadcast_to(scales[:, None], x.shape)), element_of(CODEC)), mask
        )
    weight = widen(tl.load(vectors_at(weights, rows, heads), live))
    tl.store(vectors_at(out_weights, rows, heads), (weight * scale) * scales, live)
