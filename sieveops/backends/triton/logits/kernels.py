"""The indexer's kernels. A program scores one share of a row's true length, so a loose `max_length` costs nothing.

The tiled kernel keeps a few rows' queries on chip and streams keys through the tensor cores, keys along M. Rows that
see the same keys share each tile, but each has a product of its own, so its bits do not depend on its neighbours.
Memory bounds it at one row a request, and the ReLU epilogue at many. The general kernel takes any type, width and
alignment, in fp32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import BatchView, Sight, Tokens, locate, locate_tile, sight_of
from sieveops.backends.triton.lib.cache_view import (
    CacheView,
    dequantize,
    fetch_latent,
    load_rows,
    load_scales,
    load_stored,
    records,
)
from sieveops.backends.triton.lib.language import (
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
from sieveops.backends.triton.lib.launch import Strided
from sieveops.backends.triton.small.indices import row_of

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
    rows: int  # in a group
    keys: int
    run: int  # how many of a tile's keys are known to share a page
    stages: int


class Logits(NamedTuple):
    """Where logits go. Row 0 is the batch's `first_row`, and cells are cleaned up to `clean_width`."""

    cells: Any
    first_row: Any
    clean_width: Any
    unseen_bits: Any


class Queries(NamedTuple):
    q: Any
    weights: Any
    num_heads: Any
    num_rows: Any


@triton.jit
def share_of(count: tl.tensor, share: tl.tensor, shares: tl.tensor) -> tl.tuple:
    """The bounds of one of `shares` even parts of `range(count)`."""
    each = blocks(count, shares)
    return share * each, tl.minimum((share + 1) * each, count)


@triton.jit
def _as_operand(stored: tl.tensor, DTYPE: tl.constexpr, OPERAND: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    if DTYPE == OPERAND:
        operand = stored.to(OPERAND, bitcast=True)
    elif DTYPE == E4M3 and tl.float16 == OPERAND:
        operand = e4m3_to_fp16(stored, HAS_E4M3)
    else:
        operand = narrow(decode(stored, DTYPE, HAS_E4M3), OPERAND)
    return operand


@triton.jit
def _load_query(queries: Queries, row: tl.tensor, CODEC: tl.constexpr, SCORING: tl.constexpr) -> tl.tuple:
    """One row's query as `[dim, heads]` and its weights, both padded with zeros."""
    heads = tl.arange(0, SCORING.heads)
    live = heads < queries.num_heads
    stored = tl.load(records(queries.q, row, heads)[:, None] + tl.arange(0, SCORING.dim)[None, :], live[:, None], 0)
    query = tl.trans(_as_operand(stored, SCORING.query, SCORING.operand, CODEC.has_e4m3))
    return query, tl.load(row_of(queries.weights, row) + heads, live, other=0)


@triton.jit
def _weigh_heads(products: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`[keys, heads]` products become each key's weighted sum of ReLUs."""
    return tl.sum(tl.maximum(products.to(tl.float32), 0.0, propagate_nan=tl.PropagateNan.ALL) * weights[None, :], 1)


@triton.jit
def _store_logits(
    logits: Logits, row: tl.tensor, positions: tl.tensor, x: tl.tensor, seen: tl.tensor, mask: tl.tensor
) -> None:
    if logits.cells.base.dtype.element_ty == tl.float16:
        x = tl.where(tl.abs(x) > _FP16_MAX, tl.where(x > 0, _FP16_MAX, -_FP16_MAX), x)
    # A NaN's payload must not pass for the mark of an unseen position.
    bits = tl.where(seen, tl.where(x != x, 0x7FC00000, x.to(tl.int32, bitcast=True)), logits.unseen_bits)
    store_float(row_of(logits.cells, row) + positions, bits.to(tl.float32, bitcast=True), mask)


@triton.jit
def _clean_share(logits: Logits, row: tl.tensor, length: tl.tensor, share: tl.tensor, shares: tl.tensor) -> None:
    """Writes -inf to a share of the cells past the row's length."""
    count = logits.clean_width - length
    begin, end = share_of(blocks(count, _CLEANED), share, shares)
    for block in span(begin, end):
        columns = block * _CLEANED + tl.arange(0, _CLEANED)
        unseen = tl.full((_CLEANED,), MINUS_INFINITY, tl.float32)
        store_float(row_of(logits.cells, row) + length + columns, unseen, columns < count)


@triton.jit
def _gather_keys(
    cache: CacheView,
    descriptor: tl.tensor_descriptor,
    tokens: Tokens,
    sight: Sight,
    first: tl.tensor,
    CODEC: tl.constexpr,
    SCORING: tl.constexpr,
) -> tl.tensor:
    """The keys of the tile that starts at position `first`, by ordinary loads."""
    if CODEC.group:
        fetched = fetch_latent(cache, tokens, 0, SCORING.dim, SCORING.dim, CODEC)
        keys = dequantize(fetched, SCORING.operand, SCORING.dim, CODEC)
    else:
        pointers = records(cache.latent, tokens.pages, tokens.offsets)[:, None]
        columns, mask = tl.arange(0, SCORING.dim)[None, :], tokens.seen[:, None]
        if CODEC.dense and SCORING.operand == CODEC.latent:
            stored = tl.load(pointers.to(tl.pointer_type(SCORING.operand)) + columns, mask)  # skips the registers
        else:
            stored = load_stored(cache.latent, pointers, columns, mask, CODEC.latent, CODEC.dense)
        keys = _as_operand(stored, CODEC.latent, SCORING.operand, CODEC.has_e4m3)
    return keys


@triton.jit
def _score_run(
    queries: Queries,
    cache: CacheView,
    descriptor: tl.tensor_descriptor,
    batch: BatchView,
    logits: Logits,
    row: tl.tensor,
    stop: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    FETCH: tl.constexpr,
    CODEC: tl.constexpr,
    SCORING: tl.constexpr,
) -> tl.tensor:
    """Scores the rows from `row` that share its keys, and returns their number."""
    ROWS: tl.constexpr = SCORING.rows
    leader = sight_of(batch, logits.first_row + row)
    lengths: tl.tuple = (leader.length,)
    loaded: tl.tuple = (_load_query(queries, row, CODEC, SCORING),)
    count, longest = tl.full((), 1, tl.int32), leader.length
    for step in tl.static_range(1, ROWS):
        follower = tl.minimum(row + step, stop - 1)
        own = sight_of(batch, logits.first_row + follower)
        alike = (own.table.to(tl.int64) == leader.table.to(tl.int64)) & (own.start == leader.start)
        follows = (count == step) & (row + step < stop) & alike
        lengths = lengths + (tl.where(follows, own.length, 0),)  # noqa: RUF005
        loaded = loaded + (_load_query(queries, follower, CODEC, SCORING),)  # noqa: RUF005
        count, longest = count + follows.to(tl.int32), tl.maximum(longest, lengths[step])

    sight = Sight(longest, leader.start, leader.table, leader.has_table)
    begin, end = share_of(blocks(longest, SCORING.keys), share, shares)
    for tile in span(begin, end, num_stages=SCORING.stages, disable_licm=True):
        positions = tile * SCORING.keys + tl.arange(0, SCORING.keys)
        tokens = locate_tile(sight, cache.paging, tile * SCORING.keys, SCORING.keys, SCORING.run)
        keys = FETCH(cache, descriptor, tokens, sight, tile * SCORING.keys, CODEC, SCORING)
        # A scale that covers its whole row is not negative, so it passes through the ReLU.
        scales = 1.0
        if CODEC.scale is not None and not CODEC.group:
            scales = decode(load_scales(cache, tokens, 0, tokens.seen, CODEC), CODEC.scale, False)
        for step in tl.static_range(ROWS):
            if step == 0 or step < count:
                x = _weigh_heads(dot(keys, loaded[step][0]), loaded[step][1]) * scales
                _store_logits(logits, row + step, positions, x, tokens.seen, positions < lengths[step])
    for step in tl.static_range(ROWS):
        if step < count:
            _clean_share(logits, row + step, lengths[step], share, shares)
    return count


@triton.jit
def score_group(
    queries: Queries,
    cache: CacheView,
    descriptor: tl.tensor_descriptor,
    batch: BatchView,
    logits: Logits,
    group: tl.tensor,
    group_rows: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    FETCH: tl.constexpr,
    CODEC: tl.constexpr,
    SCORING: tl.constexpr,
) -> None:
    """Scores a share of a group's rows. `FETCH` is like `_gather_keys`, and may use the TMA descriptor."""
    row = group * group_rows
    if SCORING.rows == 1:
        _score_run(queries, cache, descriptor, batch, logits, row, row + 1, share, shares, FETCH, CODEC, SCORING)
    else:
        stop = tl.minimum(row + group_rows, queries.num_rows)
        while row < stop:
            row += _score_run(
                queries, cache, descriptor, batch, logits, row, stop, share, shares, FETCH, CODEC, SCORING
            )


@triton.jit
def tiled_kernel(
    queries: Queries,
    cache: CacheView,
    batch: BatchView,
    logits: Logits,
    group_rows: tl.tensor,
    CODEC: tl.constexpr,
    SCORING: tl.constexpr,
) -> None:
    group, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    score_group(queries, cache, None, batch, logits, group, group_rows, share, shares, _gather_keys, CODEC, SCORING)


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
        products += dot(keys, decode(stored, QUERY, CODEC.has_e4m3), None, PRECISION)
    return products


@triton.jit
def general_kernel(
    queries: Queries,
    cache: CacheView,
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
    q, weights, num_heads, _ = queries
    sight = sight_of(batch, logits.first_row + row)
    begin, end = share_of(blocks(sight.length, KEYS), share, shares)
    for tile in span(begin, end):
        positions = tile * KEYS + tl.arange(0, KEYS)
        tokens = locate(sight, cache.paging, positions)
        x = tl.zeros((KEYS,), tl.float32)
        for block in span(0, blocks(num_heads, _GENERAL_HEADS)):
            heads = block * _GENERAL_HEADS + tl.arange(0, _GENERAL_HEADS)
            products = general_products(q, row, heads, num_heads, dim, cache, tokens, QUERY, COLUMNS, PRECISION, CODEC)
            x += _weigh_heads(products, tl.load(row_of(weights, row) + heads, heads < num_heads, other=0))
        _store_logits(logits, row, positions, x, tokens.seen, positions < sight.length)
    _clean_share(logits, row, sight.length, share, shares)
