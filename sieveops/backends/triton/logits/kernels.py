"""The indexer's kernels. A program scores one split of a row's true length, and longer rows get more programs.

The tiled kernel keeps a few rows' queries on chip and streams keys through the tensor cores, keys along M. Rows that
see the same keys share each tile, but each has a product of its own, so its bits do not depend on its neighbours.
Memory bounds it at one row a request, and the ReLU epilogue at many. The general kernel takes any type, width and
alignment, in fp32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops._data.elements import Element
from sieveops.backends.triton.lib.balance import Deal, find_split
from sieveops.backends.triton.lib.batch_view import (
    BatchView,
    Context,
    Tokens,
    context_of,
    find_requests,
    locate,
    locate_tile,
)
from sieveops.backends.triton.lib.cache_view import CacheView, dequantize, fetch_latent, load_scales, load_stored
from sieveops.backends.triton.lib.codec import E4M3, FP16, decode, e4m3_to_fp16, operand_type, stored_type
from sieveops.backends.triton.lib.language import (
    MINUS_INFINITY,
    ceil_div,
    dot,
    narrow,
    span,
    split_range,
    store_float,
)
from sieveops.backends.triton.lib.products import general_products
from sieveops.backends.triton.lib.tensor_view import row_of, vectors_at

MOST_ROWS = tl.constexpr(4)  # in a group
_GENERAL_HEADS = tl.constexpr(16)
_CLEANED = tl.constexpr(1024)
_CLEANED_FOR_A_KEY = tl.constexpr(32)  # cells that take as long to clean as a key to score
_FP16_MAX = tl.constexpr(65504.0)


@dataclass(frozen=True)
class Scoring:
    """What a tiled kernel is compiled for."""

    query: Element
    operand: Element  # what both sides of the product are brought to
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


class _Groups(NamedTuple):
    batch: BatchView
    logits: Logits
    num_rows: Any
    rows_each: Any
    steps: Any  # a range that covers a group's rows
    keys: Any  # in a tile


@triton.jit
def _measure_groups(groups: _Groups, numbers: tl.tensor) -> tl.tuple:
    steps = groups.steps[None, :]
    rows = numbers[:, None] * groups.rows_each + steps
    lengths = find_requests(groups.batch, groups.logits.first_row + tl.minimum(rows, groups.num_rows - 1))[2]
    work = lengths + tl.maximum(groups.logits.clean_width - lengths, 0) // _CLEANED_FOR_A_KEY
    work = tl.where((steps < groups.rows_each) & (rows < groups.num_rows), work, 0)
    return tl.sum(work.to(tl.float32), 1), ceil_div(tl.max(work, 1), groups.keys)


@triton.jit
def _as_operand(stored: tl.tensor, ELEMENT: tl.constexpr, OPERAND: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    if ELEMENT == OPERAND:
        operand = stored.to(operand_type(OPERAND), bitcast=True)
    elif ELEMENT == E4M3 and OPERAND == FP16:
        operand = e4m3_to_fp16(stored, HAS_E4M3)
    else:
        operand = narrow(decode(stored, ELEMENT, HAS_E4M3), operand_type(OPERAND))
    return operand


@triton.jit
def load_query(queries: Queries, row: tl.tensor, FORMAT: tl.constexpr, SCORING: tl.constexpr) -> tl.tuple:
    """One row's query as `[dim, heads]` and its weights, both padded with zeros."""
    heads = tl.arange(0, SCORING.heads)
    live = heads < queries.num_heads
    stored = tl.load(vectors_at(queries.q, row, heads)[:, None] + tl.arange(0, SCORING.dim)[None, :], live[:, None], 0)
    query = tl.trans(_as_operand(stored, SCORING.query, SCORING.operand, FORMAT.has_e4m3))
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
def _clean_split(logits: Logits, row: tl.tensor, length: tl.tensor, split: tl.tensor, splits: tl.tensor) -> None:
    """Writes -inf to a split of the cells past the row's length."""
    count = logits.clean_width - length
    begin, end = split_range(ceil_div(count, _CLEANED), split, splits)
    for block in span(begin, end):
        columns = block * _CLEANED + tl.arange(0, _CLEANED)
        unseen = tl.full((_CLEANED,), MINUS_INFINITY, tl.float32)
        store_float(row_of(logits.cells, row) + length + columns, unseen, columns < count)


@triton.jit
def _gather_keys(
    cache: CacheView,
    descriptor: tl.tensor_descriptor,
    tokens: Tokens,
    context: Context,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    SCORING: tl.constexpr,
) -> tl.tensor:
    """The keys of the tile that starts at position `first`, by ordinary loads."""
    if FORMAT.group:
        fetched = fetch_latent(cache, tokens, 0, SCORING.dim, SCORING.dim, FORMAT)
        keys = dequantize(fetched, operand_type(SCORING.operand), SCORING.dim, FORMAT)
    else:
        if SCORING.run > 1:
            # Whole runs take fewer steps to address. An unseen key is a row of the product, and spoils no other.
            steps = (tl.arange(0, SCORING.keys) % SCORING.run).to(tl.int64)
            runs = vectors_at(cache.latent, tokens.pages, tokens.offsets - steps.to(tl.int32))
            pointers, mask = (runs + steps * cache.latent.inner)[:, None], (tokens.pages >= 0)[:, None]
        else:
            pointers, mask = vectors_at(cache.latent, tokens.pages, tokens.offsets)[:, None], tokens.valid[:, None]
        columns = tl.arange(0, SCORING.dim)[None, :]
        if FORMAT.dense and SCORING.operand == FORMAT.latent:
            # Loaded in the operand's type, keys skip the registers.
            stored = tl.load(pointers.to(tl.pointer_type(operand_type(SCORING.operand))) + columns, mask)
        else:
            stored = load_stored(cache.latent, pointers, columns, mask, stored_type(FORMAT.latent), FORMAT.dense)
        keys = _as_operand(stored, FORMAT.latent, SCORING.operand, FORMAT.has_e4m3)
    return keys


@triton.jit
def _row_scales(cache: CacheView, tokens: Tokens, FORMAT: tl.constexpr) -> tl.tensor:
    """A scale that covers its whole row is not negative, so it passes through the ReLU."""
    scales = tl.full((), 1.0, tl.float32)
    if FORMAT.scale is not None and not FORMAT.group:
        scales = decode(load_scales(cache, tokens, 0, tokens.valid, FORMAT), FORMAT.scale, False)
    return scales


@triton.jit
def tiled_logits(
    query: tl.tuple, cache: CacheView, tokens: Tokens, FORMAT: tl.constexpr, SCORING: tl.constexpr
) -> tl.tensor:
    """What `_score_run` works out, for one row from `load_query` and any tokens."""
    keys = _gather_keys(cache, None, tokens, None, 0, FORMAT, SCORING)
    return _weigh_heads(dot(keys, query[0]), query[1]) * _row_scales(cache, tokens, FORMAT)


@triton.jit
def general_logits(
    queries: Queries,
    row: tl.tensor,
    dim: tl.tensor,
    cache: CacheView,
    tokens: Tokens,
    FORMAT: tl.constexpr,
    QUERY: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    q, weights, num_heads, _ = queries
    x = tl.zeros(tokens.pages.shape, tl.float32)
    for block in span(0, ceil_div(num_heads, _GENERAL_HEADS)):
        heads = block * _GENERAL_HEADS + tl.arange(0, _GENERAL_HEADS)
        products = general_products(q, row, heads, num_heads, dim, cache, tokens, QUERY, COLUMNS, PRECISION, FORMAT)
        x += _weigh_heads(products, tl.load(row_of(weights, row) + heads, heads < num_heads, other=0))
    return x


@triton.jit
def _score_run(
    queries: Queries,
    cache: CacheView,
    descriptor: tl.tensor_descriptor,
    batch: BatchView,
    logits: Logits,
    row: tl.tensor,
    stop: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    FETCH: tl.constexpr,
    FORMAT: tl.constexpr,
    SCORING: tl.constexpr,
) -> tl.tensor:
    """Scores the rows from `row` that share its keys, and returns their number."""
    ROWS: tl.constexpr = SCORING.rows
    leader = context_of(batch, logits.first_row + row)
    lengths: tl.tuple = (leader.length,)
    loaded: tl.tuple = (load_query(queries, row, FORMAT, SCORING),)
    count, longest = tl.full((), 1, tl.int32), leader.length
    for step in tl.static_range(1, ROWS):
        follower = tl.minimum(row + step, stop - 1)
        own = context_of(batch, logits.first_row + follower)
        alike = (own.table.to(tl.int64) == leader.table.to(tl.int64)) & (own.start == leader.start)
        follows = (count == step) & (row + step < stop) & alike
        lengths = lengths + (tl.where(follows, own.length, 0),)  # noqa: RUF005
        loaded = loaded + (load_query(queries, follower, FORMAT, SCORING),)  # noqa: RUF005
        count, longest = count + follows.to(tl.int32), tl.maximum(longest, lengths[step])

    for step in tl.static_range(ROWS):  # first, so that the tiles get the registers that this needs
        if step < count:
            _clean_split(logits, row + step, lengths[step], split, splits)
    context = Context(longest, leader.start, leader.table, leader.has_table)
    begin, end = split_range(ceil_div(longest, SCORING.keys), split, splits)
    for tile in span(begin, end, num_stages=SCORING.stages, disable_licm=True):
        positions = tile * SCORING.keys + tl.arange(0, SCORING.keys)
        tokens = locate_tile(context, cache.paging, tile * SCORING.keys, SCORING.keys, SCORING.run)
        keys = FETCH(cache, descriptor, tokens, context, tile * SCORING.keys, FORMAT, SCORING)
        scales = _row_scales(cache, tokens, FORMAT)
        for step in tl.static_range(ROWS):
            if step == 0 or step < count:
                x = _weigh_heads(dot(keys, loaded[step][0]), loaded[step][1]) * scales
                _store_logits(logits, row + step, positions, x, tokens.valid, positions < lengths[step])
    return count


@triton.jit
def score_group(
    queries: Queries,
    cache: CacheView,
    descriptor: tl.tensor_descriptor,
    batch: BatchView,
    logits: Logits,
    group_rows: tl.tensor,
    deal: Deal,
    program: tl.tensor,
    FETCH: tl.constexpr,
    FORMAT: tl.constexpr,
    SCORING: tl.constexpr,
) -> None:
    """Scores a program's split of a group's rows. `FETCH` is like `_gather_keys`, and may use the TMA descriptor."""
    steps = tl.arange(0, MOST_ROWS if SCORING.rows > 1 else 1)
    groups = _Groups(batch, logits, queries.num_rows, group_rows, steps, tl.full((), SCORING.keys, tl.int32))
    group, split, splits, _ = find_split(deal, program, groups, _measure_groups)
    row = group * group_rows
    if group >= 0:
        if SCORING.rows == 1:
            _score_run(queries, cache, descriptor, batch, logits, row, row + 1, split, splits, FETCH, FORMAT, SCORING)
        else:
            stop = tl.minimum(row + group_rows, queries.num_rows)
            while row < stop:
                row += _score_run(
                    queries, cache, descriptor, batch, logits, row, stop, split, splits, FETCH, FORMAT, SCORING
                )


@triton.jit
def tiled_kernel(
    queries: Queries,
    cache: CacheView,
    batch: BatchView,
    logits: Logits,
    group_rows: tl.tensor,
    deal: Deal,
    FORMAT: tl.constexpr,
    SCORING: tl.constexpr,
) -> None:
    score_group(queries, cache, None, batch, logits, group_rows, deal, tl.program_id(0), _gather_keys, FORMAT, SCORING)


@triton.jit
def general_kernel(
    queries: Queries,
    cache: CacheView,
    batch: BatchView,
    logits: Logits,
    dim: tl.tensor,
    deal: Deal,
    FORMAT: tl.constexpr,
    QUERY: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows = _Groups(
        batch, logits, queries.num_rows, tl.full((), 1, tl.int32), tl.arange(0, 1), tl.full((), KEYS, tl.int32)
    )
    row, split, splits, _ = find_split(deal, tl.program_id(0), rows, _measure_groups)
    if row >= 0:
        context = context_of(batch, logits.first_row + row)
        begin, end = split_range(ceil_div(context.length, KEYS), split, splits)
        for tile in span(begin, end):
            positions = tile * KEYS + tl.arange(0, KEYS)
            tokens = locate(context, cache.paging, positions)
            x = general_logits(queries, row, dim, cache, tokens, FORMAT, QUERY, COLUMNS, PRECISION)
            _store_logits(logits, row, positions, x, tokens.valid, positions < context.length)
        _clean_split(logits, row, context.length, split, splits)
