"""Narrows a long row of scores down to a shortlist that holds its best k, in order.

The row is folded into one tile of maxima. Their k-th largest is a lower bound on the row's, and little more than k
scores reach it, so a second pass lists those. One program does both passes, or several share them when
the row is much of the batch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops.backends.triton.lib.balance import MOST_UNITS, apportion, find_owner
from sieveops.backends.triton.lib.batch_view import BatchView, context_of, find_requests
from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, load_float, span, widen
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.selection import (
    ABSENT,
    TILE,
    UNRANKED,
    find_threshold,
    key_of,
    score_of,
    tile_indices,
    write_winners,
)
from sieveops.backends.triton.lib.tensor_view import Strided, row_of

UNSEEN_BITS = tl.constexpr(-1)  # a NaN that no logit is, for a position that its row does not see
_MOST_PARTS = tl.constexpr(8)
_FOLDED_COLUMNS = tl.constexpr(1024)
_FOLDED_TILES = tl.constexpr(4)
_FOLDING_WARPS = 8
_SLOT_SIZE = tl.constexpr(2 * TILE.value + 2)
_NAN = tl.constexpr(float("nan"))


class Sharing(NamedTuple):
    """`budget` programs share long rows, and each has a slot in the arrays of `_Shared`, in `scratch`.

    Narrow rows get `parts` programs each. Else that is 0: a launch of its own deals them out by the rows' lengths,
    leaves that plan in the scratch, and leaves the shared rows' maxima in place of their shortlists.
    """

    budget: Any
    parts: Any
    scratch: Any


class Rows(NamedTuple):
    """The rows from `first`, each with `scratch_size` integers of scratch. NaN and -inf get the key `worthless`."""

    scores: Strided
    width: Any
    windows: BatchView
    first: Any
    num_rows: Any
    worthless: Any
    scratch: Any
    scratch_size: Any
    sharing: Sharing


class Row(NamedTuple):
    """Entry i of `size` is position `first + i`, or `shortlist[i]` once `is_listed`."""

    scores: Any
    first: Any
    size: Any
    worthless: Any
    shortlist: Any
    is_listed: Any


class _Shared(NamedTuple):
    """A shared row's scratch: the parts' own lists of one tile each, room to join them, their sizes, and the bound."""

    lists: Any
    joined: Any
    counts: Any
    bound: Any


def scratch_size(width: int, k: int) -> int:
    return 0 if width <= TILE.value or k > TILE.value // 2 else TILE.value


def plan_sharing(device: Device, scores: Tensor, k: int, has_lengths: bool, spare_bytes: int) -> Sharing:
    """Rows are shared if they are few, or if one of them could be far longer than the rest."""
    (num_rows, width), programs = scores.shape, device.multiprocessors
    tiles = triton.cdiv(width, TILE.value)
    budget = min(programs, num_rows * min(tiles, _MOST_PARTS.value), (spare_bytes // 4 - num_rows) // _SLOT_SIZE.value)
    parts = budget // num_rows if tiles <= _FOLDED_TILES.value else 0
    could_be_uneven = tiles > _FOLDED_TILES.value and has_lengths and budget > 1
    is_worthwhile = tiles > 2 and (2 * num_rows <= budget or could_be_uneven)
    if not (is_worthwhile and scratch_size(width, k) and num_rows <= MOST_UNITS.value):
        return Sharing(0, 1, scores.new_empty(0, dtype=torch.int32))
    budget = parts * num_rows or budget
    return Sharing(budget, parts, scores.new_empty(budget * _SLOT_SIZE.value + num_rows, dtype=torch.int32))


def list_in_parts(device: Device, rows: Rows, k: int) -> None:
    """`narrow_down` finishes this."""
    warps, budget = device.chip.topk_warps, rows.sharing.budget
    if not rows.sharing.parts:
        grid = (min(rows.num_rows, budget // 2), TILE.value // _FOLDED_COLUMNS.value)
        device.run(Launch(_fold_kernel, grid, (rows,), (), _FOLDING_WARPS))
    device.run(Launch(_list_kernel, (budget,), (rows, k), (warps,), warps))


@triton.jit
def row_at(rows: Rows, number: tl.tensor) -> Row:
    context = context_of(rows.windows, rows.first + number)
    start = context.start.to(tl.int64)
    first = tl.maximum(-start, 0)
    size = tl.maximum(tl.minimum(context.length.to(tl.int64), rows.width - start) - first, 0).to(tl.int32)
    shortlist = rows.scratch + number.to(tl.int64) * rows.scratch_size
    return Row(row_of(rows.scores, number) + start, first.to(tl.int32), size, rows.worthless, shortlist, size < 0)


@triton.jit
def _count_parts(rows: Rows) -> tl.tensor:
    """How many programs share each row; 0 where one does it all. Two tiles are not worth sharing."""
    numbers = tl.arange(0, MOST_UNITS)
    lengths = find_requests(rows.windows, rows.first + tl.minimum(numbers, rows.num_rows - 1))[2]
    lengths = tl.where(numbers < rows.num_rows, tl.minimum(lengths, rows.width), 0)
    most = tl.where(lengths > 2 * TILE, tl.minimum(ceil_div(lengths, TILE), _MOST_PARTS), 1)
    parts = apportion(lengths, most, rows.sharing.budget)
    return tl.where(parts > 1, parts, 0)


@triton.jit
def _plan_of(sharing: Sharing) -> tl.tensor:
    """A word for each row: its first slot, then 16 bits for its number of parts."""
    return sharing.scratch + sharing.budget * _SLOT_SIZE


@triton.jit
def _slots_of(sharing: Sharing, number: tl.tensor) -> tl.tuple:
    """A row's first slot, and its number of parts."""
    word = tl.load(_plan_of(sharing) + number, sharing.parts == 0, other=0)
    return (word >> 16) + number * sharing.parts, (word & 0xFFFF) + sharing.parts


@triton.jit
def _load_scores(row: Row, first: tl.tensor, indices: tl.tensor, OTHER: tl.constexpr = _NAN) -> tl.tuple:
    pointers, other = row.scores + (row.first + first) + indices, tl.full(indices.shape, OTHER, tl.float32)
    return load_float(pointers, indices < row.size - first, other), row.first + first + indices


@triton.jit
def _load_nothing(row: Row, first: tl.tensor, indices: tl.tensor) -> tl.tuple:
    return indices, indices


@triton.jit
def _list_run(run: Row, maxima: tl.tensor, k: tl.tensor, out: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """Returns the bound, and how many scores were to be listed, of which one tile fits. NaN and -inf never are."""
    indices, lowest = tile_indices(WARPS), tl.full((), UNRANKED, tl.int32)
    bound = find_threshold(maxima, run, 0, indices, lowest, k, TILE // 16, _load_nothing)[0]
    least = score_of(bound)
    ties = tl.where(least == MINUS_INFINITY, 0, k)
    return bound, write_winners(run, run.size, indices, least, ties, out, TILE, _load_scores, WARPS)


@triton.jit
def _fold(row: Row, columns: tl.tensor) -> tl.tensor:
    """Keys that some score in these columns of the row's tiles reaches."""
    whole_tiles = row.size // TILE
    maxima = _load_scores(row, whole_tiles * TILE, columns, MINUS_INFINITY)[0]
    for tile in span(0, whole_tiles, loop_unroll_factor=_FOLDED_TILES):
        maxima = tl.maximum(maxima, widen(tl.load(row.scores + (row.first + tile * TILE) + columns)))
    return key_of(maxima.to(tl.int32, bitcast=True), ABSENT)


@triton.jit
def _list_alone(row: Row, k: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    bound, listed = _list_run(row, _fold(row, tl.arange(0, TILE)), k, row.shortlist, WARPS)
    return bound, tl.where(listed <= TILE, listed, -1)


@triton.jit
def _shared_by(sharing: Sharing, first_slot: tl.tensor) -> _Shared:
    lists, counts = sharing.scratch + first_slot * TILE, sharing.scratch + 2 * sharing.budget * TILE + first_slot
    return _Shared(lists, lists + sharing.budget * TILE, counts, counts + sharing.budget)


@triton.jit
def _fold_kernel(rows: Rows) -> None:
    """A program takes the same columns of every tile, so that a run of high scores still raises many maxima."""
    counts, numbers = _count_parts(rows), tl.arange(0, MOST_UNITS)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        plan = ((tl.cumsum(counts, 0) - counts) << 16) + counts
        tl.store(_plan_of(rows.sharing) + numbers, plan, numbers < rows.num_rows)
    number = find_owner(tl.minimum(counts, 1), tl.program_id(0))[0]
    if number >= 0:
        row, columns = row_at(rows, number), tl.program_id(1) * _FOLDED_COLUMNS + tl.arange(0, _FOLDED_COLUMNS)
        tl.store(row.shortlist + columns, _fold(row, columns))


@triton.jit
def _list_kernel(rows: Rows, k: tl.tensor, WARPS: tl.constexpr) -> None:
    slot = tl.program_id(0)
    if rows.sharing.parts > 0:
        number = slot // rows.sharing.parts
    else:
        numbers = tl.arange(0, MOST_UNITS)
        plan = tl.load(_plan_of(rows.sharing) + numbers, numbers < rows.num_rows, other=0)
        number = tl.max(tl.where((slot >= plan >> 16) & (slot < (plan >> 16) + (plan & 0xFFFF)), numbers, -1))
    if number >= 0:
        first_slot, parts = _slots_of(rows.sharing, number)
        row, shared, part = row_at(rows, number), _shared_by(rows.sharing, first_slot), slot - first_slot
        if rows.sharing.parts > 0:
            maxima = _fold(row, tl.arange(0, TILE))
        else:
            maxima = tl.load(row.shortlist + tl.arange(0, TILE))
        tiles = ceil_div(row.size, TILE)
        skipped = tiles * part // parts
        size = tl.minimum((tiles * (part + 1) // parts - skipped) * TILE, row.size - skipped * TILE)
        run = Row(row.scores, row.first + skipped * TILE, size, row.worthless, row.shortlist, row.is_listed)
        bound, listed = _list_run(run, maxima, k, shared.lists + part * TILE, WARPS)
        tl.store(shared.counts + part, listed)
        tl.store(shared.bound, bound, part == 0)


@triton.jit
def _join_parts(shared: _Shared, parts: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Each part lists its own ties, so the shortlist may be longer than a tile."""
    numbers = tl.arange(0, _MOST_PARTS)
    counts = tl.load(shared.counts + numbers, numbers < parts, other=0)
    listed = tl.where(tl.max(counts) <= TILE, tl.sum(counts), -1)
    for tile in span(0, ceil_div(listed, indices.shape[0])):
        places = tile * indices.shape[0] + indices
        skipped, end = tl.zeros_like(places), 0
        for part in span(1, parts):
            end += tl.load(shared.counts + part - 1)
            skipped = tl.where(places >= end, part * TILE - end, skipped)
        sources = places + skipped
        tl.store(shared.joined + places, tl.load(shared.lists + sources, places < listed), places < listed)
    return listed


@triton.jit
def narrow_down(rows: Rows, number: tl.tensor, k: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """A row as its shortlist, or whole if it is short or that overflowed; and a key that its best k reach."""
    row = row_at(rows, number)
    bound, listed, shortlist = tl.full((), UNRANKED, tl.int32), tl.full((), -1, tl.int32), row.shortlist
    if (row.size > TILE) & (rows.scratch_size > 0):
        first_slot, parts = _slots_of(rows.sharing, number)
        if parts > 1:
            shared = _shared_by(rows.sharing, first_slot)
            bound, shortlist = tl.load(shared.bound), shared.joined
            listed = _join_parts(shared, parts, tile_indices(WARPS, TILE // 2))
        else:
            bound, listed = _list_alone(row, k, WARPS)
        # Such a row may see so few positions that it gets even its worthless ones.
        listed = tl.where((bound == UNRANKED) & (rows.worthless == UNRANKED) & (listed <= k), -1, listed)
        tl.debug_barrier()
    return Row(
        row.scores, row.first, tl.where(listed >= 0, listed, row.size), row.worthless, shortlist, listed >= 0
    ), bound
