"""`indexer_logits` and the fused `indexer_topk`.

A program scores one share of one row's true length, so a loose `max_length` costs nothing. The tiled kernel keeps the
query on chip and streams keys through the tensor cores, keys along M; memory bounds it. The general kernel takes any
type, width and alignment, in fp32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops._formats import UE8M0, Layout
from sieveops.backends.triton import _topk
from sieveops.backends.triton._batch_view import BatchView, Tokens, locate, sight_of, view_batch
from sieveops.backends.triton._cache_view import (
    VECTOR_ALIGNMENT,
    CacheView,
    codec_of,
    dequantize,
    fetch_latent,
    load_rows,
    load_scales,
    records,
    view_cache,
)
from sieveops.backends.triton._chips import Chip
from sieveops.backends.triton._indices import row_of
from sieveops.backends.triton._language import (
    DTYPES,
    E4M3,
    MINUS_INFINITY,
    blocks,
    decode,
    dot,
    e4m3_to_fp16,
    narrow,
    span,
    store_float,
)
from sieveops.backends.triton._launch import Aligned, Device, Launch, Strided, aligned, realigned, strided
from sieveops.backends.triton._selection import UNRANKED
from sieveops.dispatch import IndexerLogitsCall, IndexerTopkCall

TILED_DIMS = (32, 64, 128)
MAX_TILED_HEADS = 128
MINUS_INFINITY_BITS = 0xFF800000 - (1 << 32)
_MIN_TILED_HEADS = 32
_MAX_GRID_Y = 65535
_GENERAL_HEADS = tl.constexpr(16)
_CLEANED = tl.constexpr(1024)
_FP16_MAX = tl.constexpr(65504.0)


@dataclass(frozen=True)
class Scoring:
    """What a tiled kernel is compiled for."""

    query: Any
    operand: Any  # the type that both sides of the product are brought to
    heads: int
    dim: int
    keys: int
    stages: int


class Logits(NamedTuple):
    """Where logits go. Row 0 is the batch's `first_row`, and cells are cleaned up to `clean_width`."""

    cells: Any
    first_row: Any
    clean_width: Any
    unseen_bits: Any


def indexer_logits(call: IndexerLogitsCall, device: Device) -> None:
    rows, width = call.out.shape
    logits = Logits(strided(call.out), 0, width if call.clean else 0, MINUS_INFINITY_BITS)
    _score(call, device, slice(0, rows), view_batch(call.batch, call.cache, rows), logits)


def indexer_topk(call: IndexerTopkCall, device: Device) -> None:
    num_rows = call.q.shape[0]
    batch = view_batch(call.batch, call.cache, num_rows)
    # A misaligned query is copied, one run of rows at a time.
    row_bytes = 4 * batch.limit + max(_topk.shortlist_bytes(batch.limit, call.k), call.q[0].nbytes)
    for rows in _topk.row_runs(num_rows, call.max_workspace_bytes * 15 // 16, row_bytes):
        scores = call.weights.new_empty((rows.stop - rows.start, batch.limit))
        _score(call, device, rows, batch, Logits(strided(scores), rows.start, 0, _topk.UNSEEN_BITS.value))
        _topk.pick(call, device, scores, rows, batch._replace(has_starts=0), UNRANKED.value)
        del scores  # before the next run's is allocated


def operand_dtype(query: torch.dtype, layout: Layout, has_e4m3: bool) -> torch.dtype | None:
    """The narrowest tensor-core type that holds both the query and the keys exactly, if there is one."""
    key = layout.values.dtype
    if layout.scales and layout.scales.count > 1:
        if layout.scales.dtype != UE8M0:
            return None
        key = torch.bfloat16  # scales that are powers of two go into its exponent
    if query == key and query.itemsize == 1 and (query == torch.int8 or has_e4m3):
        return query
    wide = {dtype for dtype in (query, key) if dtype.itemsize > 1} or {torch.float16}
    return wide.pop() if len(wide) == 1 and torch.float32 not in wide else None


def scoring_for(q: Tensor, operand: torch.dtype, keys: int, stages: int) -> Scoring:
    heads = max(triton.next_power_of_2(q.shape[1]), _MIN_TILED_HEADS)
    return Scoring(DTYPES[q.dtype], DTYPES[operand], heads, q.shape[2], keys, stages)


def count_shares(rows: int, width: int, keys: int, programs: int) -> int:
    """Into how many shares to cut each row, for about `programs` in all."""
    return max(min(triton.cdiv(programs, rows), triton.cdiv(width, keys), _MAX_GRID_Y), 1)


def _score(
    call: IndexerLogitsCall | IndexerTopkCall, device: Device, rows: slice, batch: BatchView, logits: Logits
) -> None:
    cache, chip, q = call.cache, device.chip, call.q[rows]
    count, heads, dim = q.shape
    operand, tile = operand_dtype(q.dtype, cache.layout, chip.has_e4m3), chip.logits
    shares = count_shares(
        count, max(batch.limit, logits.clean_width), tile.keys, tile.programs * device.multiprocessors
    )
    common = (strided(call.weights[rows]), heads, batch, logits)
    if operand and dim in TILED_DIMS and heads <= MAX_TILED_HEADS and cache._alignment == VECTOR_ALIGNMENT:
        arguments = (aligned(realigned(q)), view_cache(cache, vectorized=True), *common)
        constants = (codec_of(cache, chip), scoring_for(q, operand, _keys_for(chip, operand), tile.stages))
        device.run(Launch(_tiled_kernel, (count, shares), arguments, constants, tile.warps, tile.stages))
    else:
        shape = (DTYPES[q.dtype], 4 * chip.general.keys, chip.general.columns, chip.fp32_precision)
        arguments = (strided(q), view_cache(cache), *common, dim)
        device.run(Launch(_general_kernel, (count, shares), arguments, (codec_of(cache, chip), *shape)))


def _keys_for(chip: Chip, operand: torch.dtype) -> int:
    return max(chip.logits.keys // operand.itemsize, 64)


@triton.jit
def share_of(count: tl.tensor, share: tl.tensor, shares: tl.tensor) -> tl.tuple:
    """The bounds of one of `shares` even parts of `range(count)`."""
    each = blocks(count, shares)
    return share * each, tl.minimum((share + 1) * each, count)


@triton.jit
def as_operand(stored: tl.tensor, DTYPE: tl.constexpr, OPERAND: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    if DTYPE == OPERAND:
        operand = stored.to(OPERAND, bitcast=True)
    elif DTYPE == E4M3 and tl.float16 == OPERAND:
        operand = e4m3_to_fp16(stored, HAS_E4M3)
    else:
        operand = narrow(decode(stored, DTYPE, HAS_E4M3), OPERAND)
    return operand


@triton.jit
def load_query(
    q: Aligned, weights: Strided, row: tl.tensor, num_heads: tl.tensor, CODEC: tl.constexpr, SCORING: tl.constexpr
) -> tl.tuple:
    """One row's query as `[dim, heads]` and its weights, both padded with zeros."""
    heads = tl.arange(0, SCORING.heads)
    pointers = records(q, row, heads)[:, None] + tl.arange(0, SCORING.dim)[None, :]
    stored = tl.load(pointers, (heads < num_heads)[:, None], other=0)
    query = tl.trans(as_operand(stored, SCORING.query, SCORING.operand, CODEC.has_e4m3))
    return query, tl.load(row_of(weights, row) + heads, heads < num_heads, other=0)


@triton.jit
def weigh_heads(products: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`[keys, heads]` products become each key's weighted sum of ReLUs."""
    return tl.sum(tl.maximum(products.to(tl.float32), 0.0, propagate_nan=tl.PropagateNan.ALL) * weights[None, :], 1)


@triton.jit
def scale_logits(x: tl.tensor, cache: CacheView, tokens: Tokens, CODEC: tl.constexpr) -> tl.tensor:
    """Applies a scale that covers its whole row. None is negative, so it passes through the ReLU."""
    if CODEC.scale is not None and not CODEC.group:
        x *= decode(load_scales(cache, tokens, 0, tokens.seen, CODEC), CODEC.scale, False)
    return x


@triton.jit
def store_logits(
    logits: Logits, row: tl.tensor, positions: tl.tensor, x: tl.tensor, seen: tl.tensor, mask: tl.tensor
) -> None:
    if logits.cells.base.dtype.element_ty == tl.float16:
        x = tl.where(tl.abs(x) > _FP16_MAX, tl.where(x > 0, _FP16_MAX, -_FP16_MAX), x)
    # A NaN's payload must not pass for the mark of an unseen position.
    bits = tl.where(seen, tl.where(x != x, 0x7FC00000, x.to(tl.int32, bitcast=True)), logits.unseen_bits)
    store_float(row_of(logits.cells, row) + positions, bits.to(tl.float32, bitcast=True), mask)


@triton.jit
def clean_share(logits: Logits, row: tl.tensor, length: tl.tensor, share: tl.tensor, shares: tl.tensor) -> None:
    """Writes -inf to a share of the cells past the row's length."""
    count = logits.clean_width - length
    begin, end = share_of(blocks(count, _CLEANED), share, shares)
    for block in span(begin, end):
        columns = block * _CLEANED + tl.arange(0, _CLEANED)
        unseen = tl.full((_CLEANED,), MINUS_INFINITY, tl.float32)
        store_float(row_of(logits.cells, row) + length + columns, unseen, columns < count)


@triton.jit
def _tiled_kernel(
    q: Aligned,
    cache: CacheView,
    weights: Strided,
    num_heads: tl.tensor,
    batch: BatchView,
    logits: Logits,
    CODEC: tl.constexpr,
    SCORING: tl.constexpr,
) -> None:
    row, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sight = sight_of(batch, logits.first_row + row)
    query, weight = load_query(q, weights, row, num_heads, CODEC, SCORING)
    begin, end = share_of(blocks(sight.length, SCORING.keys), share, shares)
    for tile in span(begin, end, num_stages=SCORING.stages):
        positions = tile * SCORING.keys + tl.arange(0, SCORING.keys)
        tokens = locate(sight, cache.paging, positions)
        if CODEC.group:
            fetched = fetch_latent(cache, tokens, 0, SCORING.dim, SCORING.dim, CODEC)
            keys = dequantize(fetched, SCORING.operand, SCORING.dim, CODEC)
        else:
            pointers = records(cache.latent, tokens.pages, tokens.offsets)[:, None]
            if SCORING.operand == CODEC.latent:
                pointers = pointers.to(tl.pointer_type(SCORING.operand))  # so that it goes straight to the product
            stored = tl.load(pointers + tl.arange(0, SCORING.dim)[None, :], tokens.seen[:, None])
            keys = as_operand(stored, CODEC.latent, SCORING.operand, CODEC.has_e4m3)
        x = scale_logits(weigh_heads(dot(keys, query), weight), cache, tokens, CODEC)
        store_logits(logits, row, positions, x, tokens.seen, positions < sight.length)
    clean_share(logits, row, sight.length, share, shares)


@triton.jit
def general_products(
    q: Strided,
    row: tl.tensor,
    heads: tl.tensor,
    num_heads: tl.tensor,
    dim: tl.tensor,
    cache: CacheView,
    tokens: Tokens,
    QUERY: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    CODEC: tl.constexpr,
) -> tl.tensor:
    """`[keys, heads]` products in fp32, `COLUMNS` of the row at a time."""
    products = tl.zeros((tokens.pages.shape[0], heads.shape[0]), tl.float32)
    for block in span(0, blocks(dim, COLUMNS)):
        columns = (block * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        stored = tl.load(records(q, row, heads)[None, :] + columns, (heads < num_heads)[None, :] & (columns < dim), 0)
        keys = load_rows(cache, tokens, block * COLUMNS, dim, COLUMNS, CODEC)
        products += tl.dot(keys, decode(stored, QUERY, CODEC.has_e4m3), input_precision=PRECISION)
    return products


@triton.jit
def _general_kernel(
    q: Strided,
    cache: CacheView,
    weights: Strided,
    num_heads: tl.tensor,
    batch: BatchView,
    logits: Logits,
    dim: tl.tensor,
    CODEC: tl.constexpr,
    QUERY: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sight = sight_of(batch, logits.first_row + row)
    begin, end = share_of(blocks(sight.length, KEYS), share, shares)
    for tile in span(begin, end):
        positions = tile * KEYS + tl.arange(0, KEYS)
        tokens = locate(sight, cache.paging, positions)
        x = tl.zeros((KEYS,), tl.float32)
        for block in span(0, blocks(num_heads, _GENERAL_HEADS)):
            heads = block * _GENERAL_HEADS + tl.arange(0, _GENERAL_HEADS)
            products = general_products(q, row, heads, num_heads, dim, cache, tokens, QUERY, COLUMNS, PRECISION, CODEC)
            x += weigh_heads(products, tl.load(row_of(weights, row) + heads, heads < num_heads, other=0))
        store_logits(logits, row, positions, x, tokens.seen, positions < sight.length)
    clean_share(logits, row, sight.length, share, shares)
