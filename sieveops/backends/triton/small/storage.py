"""`store`, `gather` and `quantize_query`.

A program converts a few rows; in a cache, just one scale group of them. All three are bound by memory, or at decode
sizes by the launch.
"""

import torch
import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import Paging, tokens_at
from sieveops.backends.triton.lib.cache_view import (
    CacheView,
    codec_of,
    load_rows,
    load_scales,
    records,
    store_stored,
    view_cache,
)
from sieveops.backends.triton.lib.language import (
    DTYPES,
    INTERPRETED,
    blocks,
    decode,
    encode,
    only_if,
    scale_for,
    span,
    store_float,
    widen,
)
from sieveops.backends.triton.lib.launch import Device, Launch, Long, Strided, strided
from sieveops.dispatch import GatherCall, QuantizeQueryCall, StoreCall

_ROWS = tl.constexpr(256 if INTERPRETED else 8)
_COLUMNS = tl.constexpr(128)
_MAX_GRID_Y = 65535


def store(call: StoreCall, device: Device) -> None:
    cache, layout, values = call.cache, call.cache.layout, call.values
    count, split = values.shape
    rope, width = (values, split) if call.rope is None else (call.rope, split + call.rope.shape[1])
    computes_scales = layout.scale_rule in ("pow2", "absmax")
    group = layout.write_group if computes_scales else _COLUMNS.value
    padding = cache.fields.values if cache.fields.padding is None else cache.fields.padding
    arguments = (view_cache(cache), strided(padding), cache.dim, strided(values), strided(rope), split, width)
    constants = (codec_of(cache, device.chip), group, computes_scales, layout.padding is not None)
    grid = (triton.cdiv(count, _ROWS.value), min(triton.cdiv(cache.dim, group), _MAX_GRID_Y))
    device.run(Launch(_store_kernel, grid, (*arguments, _as_words(call.slots), Long(count)), constants))


def gather(call: GatherCall, device: Device) -> None:
    count, dim = call.out.shape
    grid = (triton.cdiv(count, _ROWS.value), min(triton.cdiv(dim, _COLUMNS.value), _MAX_GRID_Y))
    arguments = (view_cache(call.cache), dim, _as_words(call.slots), Long(count), strided(call.out))
    device.run(Launch(_gather_kernel, grid, arguments, (codec_of(call.cache, device.chip),)))


def quantize_query(call: QuantizeQueryCall, device: Device) -> None:
    rows, heads, dim = call.q.shape
    tensors = map(strided, (call.q, call.weights, call.out, call.out_weights))
    grid = (triton.cdiv(rows * heads, _ROWS.value),)
    device.run(Launch(_quantize_kernel, grid, (*tensors, call.scale, rows, heads, dim), (DTYPES[call.dtype],)))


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
    CODEC: tl.constexpr,
    GROUP: tl.constexpr,
    COMPUTES_SCALES: tl.constexpr,
    HAS_PADDING: tl.constexpr,
) -> None:
    rows, tokens = _locate_slots(slots, count, cache.paging)
    pages, offsets, live = tokens.pages, tokens.offsets, tokens.seen[:, None]
    for group in span(tl.program_id(1), blocks(dim, GROUP), tl.num_programs(1)):
        columns = (group * GROUP + tl.arange(0, GROUP))[None, :]
        in_values, in_rope = columns < split, (columns >= split) & (columns < width)
        front = tl.load(values.base + rows[:, None] * values.outer + columns, live & in_values, other=0)
        back = tl.load(rope.base + rows[:, None] * rope.outer + (columns - split), live & in_rope, other=0)
        x = tl.where(in_values, widen(front), widen(back))
        if group * GROUP < cache.latent_width:
            if COMPUTES_SCALES:
                scales = scale_for(tl.max(tl.abs(x), 1), CODEC.latent, CODEC.scale)[:, None]
                COPIES: tl.constexpr = GROUP // CODEC.group if CODEC.group else 1
                copies = group * COPIES + tl.arange(0, COPIES)[None, :]
                scaled = records(cache.scales, pages, offsets)[:, None]
                store_stored(cache.scales, scaled, copies, encode(scales, CODEC.scale), live, CODEC.dense)
                x = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
            elif CODEC.scale is not None:
                scales = decode(load_scales(cache, tokens, 0, tokens.seen, CODEC), CODEC.scale, False)[:, None]
                x = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
            latents, mask = records(cache.latent, pages, offsets)[:, None], live & (columns < cache.latent_width)
            store_stored(cache.latent, latents, columns, encode(x, CODEC.latent), mask, CODEC.dense)
        elif CODEC.rope is not None:
            ropes, columns = records(cache.rope, pages, offsets)[:, None], columns - cache.latent_width
            inside = live & (columns < dim - cache.latent_width)
            store_stored(cache.rope, ropes, columns, encode(x, CODEC.rope), inside, CODEC.dense)
    if HAS_PADDING:
        tl.store(records(padding, pages, offsets)[:, None], 0, only_if(tl.program_id(1) == 0, live))


@triton.jit
def _gather_kernel(
    cache: CacheView, dim: tl.tensor, slots: Strided, count: tl.tensor, out: Strided, CODEC: tl.constexpr
) -> None:
    rows, tokens = _locate_slots(slots, count, cache.paging)
    for block in span(tl.program_id(1), blocks(dim, _COLUMNS), tl.num_programs(1)):
        x = load_rows(cache, tokens, block * _COLUMNS, dim, _COLUMNS, CODEC)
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
    DTYPE: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    rows, heads = pairs // num_heads, pairs % num_heads
    live = rows < num_rows
    sources, targets = records(q, rows, heads)[:, None], records(out, rows, heads)[:, None]
    amax = tl.zeros((_ROWS,), tl.float32)
    for block in span(0, blocks(dim, _COLUMNS)):
        columns = (block * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
        x = widen(tl.load(sources + columns, live[:, None] & (columns < dim), other=0))
        amax = tl.maximum(amax, tl.max(tl.abs(x), 1))
    scales = scale_for(amax, DTYPE, tl.float32)
    for block in span(0, blocks(dim, _COLUMNS)):
        columns = (block * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
        mask = live[:, None] & (columns < dim)
        x = widen(tl.load(sources + columns, mask, other=0))
        tl.store(targets + columns, encode(tl.div_rn(x, tl.broadcast_to(scales[:, None], x.shape)), DTYPE), mask)
    weight = widen(tl.load(records(weights, rows, heads), live))
    tl.store(records(out_weights, rows, heads), (weight * scale) * scales, live)
