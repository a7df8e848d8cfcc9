"""Which keys a program attends to: a row's columns of indices, and its split of them.

Splits take turns at tiles of columns, so that each gets as many of the valid indices, wherever those stand.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops.backends.triton.attention.results import Partials, Results
from sieveops.backends.triton.lib.balance import Deal, find_split
from sieveops.backends.triton.lib.batch_view import BatchView, Context, Paging, find_requests
from sieveops.backends.triton.lib.language import ceil_div, only_if
from sieveops.backends.triton.lib.tensor_view import row_of

MIN_SPLIT = tl.constexpr(64)  # keys
MAX_SHORT_SPLITS = tl.constexpr(64)  # more are worth their joining only when each is long
_LONG_SPLIT = tl.constexpr(512)


class Picks(NamedTuple):
    """The indices to attend to. Without them, column c stands for position c."""

    indices: Any
    counts: Any
    width: Any
    has_indices: Any
    has_counts: Any


class Schedule(NamedTuple):
    """One launch: the rows of `Partials`, over one of the caches, whose slots begin at `first_slot`."""

    deal: Deal
    cache_number: Any
    first_slot: Any


class Task(NamedTuple):
    """One program's work. The row is -1 if it has none, and the slot is -1 if it finishes the row."""

    row: Any
    first_head: Any
    split: Any
    splits: Any
    slot: Any


class _Rows(NamedTuple):
    batch: BatchView
    picks: Picks
    first: Any


@triton.jit
def _measure_rows(rows: _Rows, numbers: tl.tensor) -> tl.tuple:
    """A row seldom picks more keys than it sees."""
    picks, numbers = rows.picks, rows.first + numbers
    keys = find_requests(rows.batch, numbers)[2]
    keys = tl.minimum(keys, tl.load(picks.counts + numbers, only_if(picks.has_counts != 0, numbers >= 0), other=keys))
    keys = tl.maximum(tl.where(picks.has_indices != 0, tl.minimum(keys, picks.width), keys), 0)
    return keys, tl.minimum(keys // MIN_SPLIT, tl.maximum(keys // _LONG_SPLIT, MAX_SHORT_SPLITS))


@triton.jit
def take_task(
    number: tl.tensor,
    batch: BatchView,
    picks: Picks,
    results: Results,
    partials: Partials,
    schedule: Schedule,
    HEADS: tl.constexpr,
) -> Task:
    """Also notes the row's slots for the join. A split's blocks of heads are adjacent, to find its keys in L2."""
    head_blocks = ceil_div(results.num_heads, HEADS)
    program, first_head = number // head_blocks, number % head_blocks * HEADS
    unit, split, splits, slot = find_split(
        schedule.deal, program, _Rows(batch, picks, partials.first_row), _measure_rows
    )
    slot = tl.where(partials.num_caches > 1, schedule.first_slot + program, tl.where(splits > 1, slot, -1))
    if (unit >= 0) & (split == 0) & (first_head == 0):
        noted = partials.ranges + 2 * (unit * partials.num_caches + schedule.cache_number)
        tl.store(noted, slot)
        tl.store(noted + 1, splits)
    return Task(tl.where(unit >= 0, partials.first_row + unit, -1), first_head, split, splits, slot)


@triton.jit
def count_columns(picks: Picks, context: Context, paging: Paging, row: tl.tensor) -> tl.tensor:
    stored = paging.num_pages.to(tl.int64) * paging.page_size - context.start
    reach = tl.where(context.has_table, context.length, tl.maximum(tl.minimum(stored, context.length), 0).to(tl.int32))
    count = tl.where((picks.has_indices != 0) & (reach > 0), picks.width, reach)
    return tl.minimum(count, tl.load(picks.counts + row, picks.has_counts != 0, other=count))


@triton.jit
def load_positions(picks: Picks, row: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    """-1 from column `count`."""
    inside = (columns >= 0) & (columns < count)
    mask = only_if(picks.has_indices != 0, inside)
    return tl.load(row_of(picks.indices, row) + columns, mask, other=tl.where(inside, columns, -1))
