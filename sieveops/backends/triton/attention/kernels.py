"""`sparse_attention`'s kernels. A program takes one row, a block of heads and a split of the row's indices.

The tiled kernel gathers each key once, decodes it to q's 16-bit type and uses it as key and as value. It is bound by
the gather at few heads and by decoding and the matrix products at many. The general kernel takes any type, width and
alignment in fp32, and scores the keys again for each block of value columns.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from sieveops.backends.triton.attention.results import Partials, Results, store_columns
from sieveops.backends.triton.attention.tasks import Picks, Schedule, Task, count_columns, load_positions, take_task
from sieveops.backends.triton.lib.batch_view import (
    BatchView,
    Context,
    Paging,
    Tokens,
    context_of,
    locate,
    slots_of,
    tokens_at,
)
from sieveops.backends.triton.lib.cache_view import CacheView, dequantize, fetch_latent, load_rope, load_rows
from sieveops.backends.triton.lib.codec import elements_in
from sieveops.backends.triton.lib.language import (
    INTERPRETED,
    MINUS_INFINITY,
    ceil_div,
    convert,
    dot,
    narrow,
    opaque,
    span,
)
from sieveops.backends.triton.lib.products import general_products
from sieveops.backends.triton.lib.shapes import MAX_TAIL
from sieveops.backends.triton.lib.softmax import advance
from sieveops.backends.triton.lib.tensor_view import Aligned, Strided, row_of, vectors_at

TAIL = tl.constexpr(MAX_TAIL)
LISTED = tl.constexpr(1024)  # the most slots in a program's list
GENERAL_HEADS = tl.constexpr(16)


@dataclass(frozen=True)
class Tiling:
    """What a tiled kernel is compiled for. A row is `front` columns, padded to `padded`, then a `tail` of up to 64."""

    dtype: Any
    heads: int
    keys: int
    stages: int
    keys_first: bool
    prefetch: bool
    pinned: bool
    ahead: bool
    late_sum: bool
    front: int
    padded: int
    tail: int
    value_dim: int


@triton.jit
def _list_slots(context: Context, paging: Paging, positions: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Lists the slots of the valid positions, in order, and returns their number."""
    tokens = locate(context, paging, positions)
    marks = tokens.valid.to(tl.int32)
    tl.debug_barrier()
    tl.store(slots + (tl.cumsum(marks, 0) - 1), slots_of(paging, tokens), tokens.valid)
    tl.debug_barrier()
    return tl.sum(marks)


@triton.jit
def _read_slots(slots: tl.tensor, size: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Past its end the list repeats its last slot, so that no load of a key needs a mask."""
    return tl.load(slots + tl.minimum(entries, size - 1))


@triton.jit
def _listed_tokens(cache: CacheView, slots: tl.tensor) -> Tokens:
    return tokens_at(cache.paging, slots, tl.full(slots.shape, 1, tl.int1))


@triton.jit
def _fetch_front(cache: CacheView, slots: tl.tensor, FORMAT: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    return fetch_latent(cache, _listed_tokens(cache, slots), 0, TILING.front, TILING.padded, FORMAT)


@triton.jit
def _decode_front(fetched: tl.tuple, FORMAT: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    front = dequantize(fetched, TILING.dtype, TILING.padded, FORMAT)
    if TILING.pinned and FORMAT.scale is not None:
        # Triton would otherwise move the stored bytes to both products' layouts, and decode them twice.
        front = opaque(front)
    return front


@triton.jit
def _load_tail(cache: CacheView, slots: tl.tensor, FORMAT: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    tokens, columns = _listed_tokens(cache, slots), tl.arange(0, TAIL)
    if not TILING.tail:
        tail = 0
    elif FORMAT.rope is not None:
        tail = convert(load_rope(cache, tokens, columns, columns < TILING.tail, FORMAT), TILING.dtype)
    else:
        fetched = fetch_latent(cache, tokens, TILING.front, TILING.front + TILING.tail, TAIL, FORMAT)
        tail = dequantize(fetched, TILING.dtype, TAIL, FORMAT)
    return tail


@triton.jit
def _prefetch(
    cache: CacheView, slots: tl.tensor, size: tl.tensor, first: tl.tensor, FORMAT: tl.constexpr, TILING: tl.constexpr
) -> None:
    """Asks L2 for eight evenly spaced pieces of each key of a tile."""
    pieces = tl.arange(0, 8 * TILING.keys)
    tokens = _listed_tokens(cache, _read_slots(slots, size, first + pieces // 8))
    UNIT: tl.constexpr = cache.latent.base.dtype.element_ty
    LAST: tl.constexpr = TILING.front // elements_in(UNIT.primitive_bitwidth, FORMAT.latent) - 1
    pointers = vectors_at(cache.latent, tokens.pages, tokens.offsets) + pieces % 8 * LAST // 7
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def _score(query: tl.tensor, keys: tl.tensor, scores: tl.tensor, KEYS_FIRST: tl.constexpr) -> tl.tensor:
    return dot(keys, tl.trans(query), scores) if KEYS_FIRST else dot(query, tl.trans(keys), scores)


@triton.jit
def _accumulate(
    weighted: tl.tensor, decay: tl.tensor, weights: tl.tensor, values: tl.tensor, KEYS_FIRST: tl.constexpr
) -> tl.tensor:
    if KEYS_FIRST:
        weighted = dot(tl.trans(values), weights, weighted * decay[None, :])
    else:
        weighted = dot(weights, values, weighted * decay[:, None])
    return weighted


@triton.jit
def attend(
    query: tl.tuple,
    cache: CacheView,
    batch: BatchView,
    picks: Picks,
    factor: tl.tensor,
    results: Results,
    partials: Partials,
    task: Task,
    slots: tl.tensor,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One program's work, given the query's front and tail as `[heads, columns]`."""
    KEYS_FIRST: tl.constexpr = TILING.keys_first
    KEY_AXIS: tl.constexpr = 0 if KEYS_FIRST else 1
    TAIL_IS_VALUE: tl.constexpr = TILING.value_dim > TILING.front
    AHEAD: tl.constexpr = TILING.ahead and FORMAT.words
    HEADS: tl.constexpr = TILING.heads
    KEYS: tl.constexpr = TILING.keys
    PADDED: tl.constexpr = TILING.padded
    row, heads = task.row, task.first_head + tl.arange(0, HEADS)
    context = context_of(batch, row)
    count = count_columns(picks, context, cache.paging, row)
    own_tiles = ceil_div(ceil_div(count, KEYS) - task.split, task.splits)

    row_max, row_sum = tl.full((HEADS,), MINUS_INFINITY, tl.float32), tl.zeros((HEADS,), tl.float32)
    front_sum, tail_sum = tl.zeros((HEADS, PADDED), tl.float32), tl.zeros((HEADS, TAIL), tl.float32)
    if TILING.late_sum:
        row_sum = tl.zeros((KEYS, HEADS) if KEYS_FIRST else (HEADS, KEYS), tl.float32)
    if KEYS_FIRST:
        front_sum, tail_sum = tl.trans(front_sum), tl.trans(tail_sum)
    for first_tile in span(0, own_tiles, LISTED // KEYS):
        tiles = first_tile + tl.arange(0, LISTED) // KEYS
        columns = tl.where(
            tiles < own_tiles, (tiles * task.splits + task.split) * KEYS + tl.arange(0, LISTED) % KEYS, -1
        )
        size = _list_slots(context, cache.paging, load_positions(picks, row, columns, count), slots)
        if size > 0:
            # Triton's pipeline brings the fronts. Tails come a tile ahead in registers, which spares it their buffers.
            upcoming = _read_slots(slots, size, tl.arange(0, KEYS))
            tail = _load_tail(cache, upcoming, FORMAT, TILING)
            if AHEAD:
                fetched = _fetch_front(cache, upcoming, FORMAT, TILING)
            # Hoisted out of the loop, the matrix descriptors would take the registers that the sums need.
            for first in span(0, size, KEYS, num_stages=TILING.stages, disable_licm=True):
                if not AHEAD:
                    fetched = _fetch_front(cache, upcoming, FORMAT, TILING)
                front = _decode_front(fetched, FORMAT, TILING)
                upcoming = _read_slots(slots, size, first + KEYS + tl.arange(0, KEYS))
                if AHEAD:
                    fetched = _fetch_front(cache, upcoming, FORMAT, TILING)
                elif TILING.prefetch and not INTERPRETED:
                    _prefetch(cache, slots, size, first + KEYS, FORMAT, TILING)

                # A branch hides that this product feeds another. Triton would give each warpgroup all of it to do.
                weights = tl.zeros((KEYS, HEADS) if KEYS_FIRST else (HEADS, KEYS), TILING.dtype)
                decay = tl.zeros((HEADS,), tl.float32)
                if first < size:
                    scores = _score(query[0], front, None, KEYS_FIRST) * factor
                    if TILING.tail:
                        scores += _score(query[1], tail, None, KEYS_FIRST) * factor
                    listed = tl.expand_dims(first + tl.arange(0, KEYS) < size, 1 - KEY_AXIS)
                    wide, decay, row_max, row_sum = advance(
                        tl.where(listed, scores, MINUS_INFINITY), row_max, row_sum, KEY_AXIS
                    )
                    weights = narrow(wide, TILING.dtype)
                front_sum = _accumulate(front_sum, decay, weights, front, KEYS_FIRST)
                if TAIL_IS_VALUE:
                    tail_sum = _accumulate(tail_sum, decay, weights, tail, KEYS_FIRST)
                tail = _load_tail(cache, upcoming, FORMAT, TILING)

    if KEYS_FIRST:
        front_sum, tail_sum = tl.trans(front_sum), tl.trans(tail_sum)
    if TILING.late_sum:
        row_sum = tl.sum(row_sum, KEY_AXIS)
    FRONT_VALUES: tl.constexpr = TILING.front if TAIL_IS_VALUE else TILING.value_dim
    front_columns, tail_columns = tl.arange(0, TILING.padded), TILING.front + tl.arange(0, TAIL)
    softmax = (front_sum, row_max, row_sum)
    store_columns(results, partials, row, heads, task.slot, softmax, front_columns, FRONT_VALUES, True)
    if TAIL_IS_VALUE:
        softmax = (tail_sum, row_max, row_sum)
        store_columns(results, partials, row, heads, task.slot, softmax, tail_columns, TILING.value_dim, False)


@triton.jit
def _load_query(
    q: Aligned, row: tl.tensor, heads: tl.tensor, num_heads: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(vectors_at(q, row, heads)[:, None] + columns, (heads < num_heads)[:, None] & (columns < COUNT), 0)


@triton.jit
def tiled_kernel(
    q_front: Aligned,
    q_tail: Aligned,
    lists: Strided,
    cache: CacheView,
    batch: BatchView,
    picks: Picks,
    factor: tl.tensor,
    results: Results,
    partials: Partials,
    schedule: Schedule,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    task = take_task(tl.program_id(0), batch, picks, results, partials, schedule, TILING.heads)
    if task.row >= 0:
        heads, slots = task.first_head + tl.arange(0, TILING.heads), row_of(lists, tl.program_id(0))
        front = _load_query(q_front, task.row, heads, results.num_heads, TILING.front, TILING.padded)
        tail = _load_query(q_tail, task.row, heads, results.num_heads, TILING.tail, TAIL)
        attend((front, tail), cache, batch, picks, factor, results, partials, task, slots, FORMAT, TILING)


@triton.jit
def general_kernel(
    q: Strided,
    dim: tl.tensor,
    value_dim: tl.tensor,
    cache: CacheView,
    batch: BatchView,
    picks: Picks,
    factor: tl.tensor,
    results: Results,
    partials: Partials,
    schedule: Schedule,
    FORMAT: tl.constexpr,
    QUERY: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, first_head, split, splits, slot = take_task(
        tl.program_id(0), batch, picks, results, partials, schedule, GENERAL_HEADS
    )
    heads, first_value = first_head + tl.arange(0, GENERAL_HEADS), tl.program_id(1) * VALUES
    if row >= 0:
        context = context_of(batch, row)
        count = count_columns(picks, context, cache.paging, row)
        row_max, row_sum = tl.full((GENERAL_HEADS,), MINUS_INFINITY, tl.float32), tl.zeros((GENERAL_HEADS,), tl.float32)
        weighted = tl.zeros((VALUES, GENERAL_HEADS), tl.float32)
        for tile in span(split, ceil_div(count, KEYS), splits):
            positions = load_positions(picks, row, tile * KEYS + tl.arange(0, KEYS), count)
            tokens = locate(context, cache.paging, positions)
            products = general_products(
                q, row, heads, results.num_heads, dim, cache, tokens, QUERY, COLUMNS, PRECISION, FORMAT
            )
            scores = tl.where(tokens.valid[:, None], products * factor, MINUS_INFINITY)
            weights, decay, row_max, row_sum = advance(scores, row_max, row_sum, 0)
            values = load_rows(cache, tokens, first_value, value_dim, VALUES, FORMAT)
            weighted = weighted * decay[None, :] + dot(tl.trans(values), weights, None, PRECISION)
        softmax, columns = (tl.trans(weighted), row_max, row_sum), first_value + tl.arange(0, VALUES)
        store_columns(results, partials, row, heads, slot, softmax, columns, value_dim, first_value == 0)
