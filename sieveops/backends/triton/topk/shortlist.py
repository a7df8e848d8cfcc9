"""Narrows a long row of scores down to a shortlist that holds its best k, in order.

The row is folded into one tile of maxima. Their k-th largest is a lower bound on the row's, and little more than k
scores reach it, so a second pass lists those. One program does both passes, or several share them when rows are few.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import BatchView, context_of
from sieveops.backends.triton.lib.language import ceil_div, span, widen
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.selection import (
    ABSENT,
    TILE,
    UNRANKED,
    find_threshold,
    key_of,
    tile_indices,
    write_winners,
)
from sieveops.backends.triton.lib.tensor_view import Strided, row_of

UNSEEN_BITS = tl.constexpr(-1)  # a NaN that no logit is, for a position that its row does not see
_MOST_PARTS = tl.constexpr(8)
_FOLDED_COLUMNS = tl.constexpr(512)
_FOLDED_TILES = tl.constexpr(4)
_HEADER = tl.constexpr(32)


class Rows(NamedTuple):
    """The rows from `first`, each with `scratch_size` integers of scratch. NaN and -inf get the key `worthless`."""

    scores: Strided
    width: Any
    windows: BatchView
    first: Any
    worthless: Any
    scratch: Any
    scratch_size: Any
    parts: Any


class Row(NamedTuple):
    """Entry i of `size` is position `first + i`, or `shortlist[i]` once `is_listed`."""

    scores: Any
    first: Any
    size: Any
    worthless: Any
    shortlist: Any
    is_listed: Any


class _Shared(NamedTuple):
    """What follows a shared row's shortlist in its scratch: the parts' own lists of one tile each, and their sizes."""

    lists: Any
    maxima: Any
    counts: Any
    bound: Any


def scratch_size(width: int, k: int, parts: int = 1) -> int:
    if width <= TILE.value or k > TILE.value // 2:
        return 0
    return TILE.value if parts == 1 else (2 * parts + 1) * TILE.value + _HEADER.value


def count_parts(device: Device, num_rows: int, width: int, k: int, budget: int) -> int:
    """How many programs share each row. Two tiles are not worth the extra launches."""
    tiles = triton.cdiv(width, TILE.value)
    most = min(device.multiprocessors // num_rows, tiles, _MOST_PARTS.value) if tiles > 2 else 1
    return next(
        (parts for parts in range(most, 1, -1) if 0 < 4 * num_rows * scratch_size(width, k, parts) <= budget), 1
    )


def list_in_parts(device: Device, rows: Rows, num_rows: int, k: int) -> None:
    """`join_parts` finishes this."""
    warps = device.chip.topk_warps
    device.run(Launch(_fold_kernel, (num_rows, TILE.value // _FOLDED_COLUMNS.value), (rows,)))
    device.run(Launch(_list_kernel, (num_rows, rows.parts), (rows, k), (warps,), warps))


@triton.jit
def own_row(rows: Rows) -> Row:
    context = context_of(rows.windows, rows.first + tl.program_id(0))
    start = context.start.to(tl.int64)
    first = tl.maximum(-start, 0)
    size = tl.maximum(tl.minimum(context.length.to(tl.int64), rows.width - start) - first, 0).to(tl.int32)
    shortlist = rows.scratch + tl.program_id(0).to(tl.int64) * rows.scratch_size
    scores = row_of(rows.scores, tl.program_id(0)) + start
    return Row(scores, first.to(tl.int32), size, rows.worthless, shortlist, size < 0)


@triton.jit
def load_keys(row: Row, positions: tl.tensor, inside: tl.tensor) -> tl.tuple:
    bits = widen(tl.load(row.scores + positions, inside, other=0)).to(tl.int32, bitcast=True)
    return tl.where(inside & (bits != UNSEEN_BITS), key_of(bits, row.worthless), ABSENT), positions


@triton.jit
def _load_run(row: Row, indices: tl.tensor) -> tl.tuple:
    return load_keys(row, row.first + indices, indices < row.size)


@triton.jit
def _list_run(run: Row, maxima: tl.tensor, k: tl.tensor, out: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """Returns the bound, and how many scores were to be listed, of which one tile fits."""
    indices, lowest = tile_indices(WARPS), tl.full((), UNRANKED, tl.int32)
    bound = find_threshold(maxima, run, 0, indices, lowest, k, TILE // 16, _load_run)[0]
    # One tie more than k keeps it visible that the row does not fit whole.
    return bound, write_winners(run, run.size, indices, bound, k + 1, out, TILE, _load_run, WARPS)


@triton.jit
def list_alone(row: Row, k: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """Returns the bound and the shortlist's size, which is -1 if it overflowed."""
    columns = tl.arange(0, TILE)
    maxima = _load_run(row, columns)[0]
    for tile in span(1, ceil_div(row.size, TILE)):
        maxima = tl.maximum(maxima, _load_run(row, tile * TILE + columns)[0])
    bound, listed = _list_run(row, maxima, k, row.shortlist, WARPS)
    return bound, tl.where(listed <= TILE, listed, -1)


@triton.jit
def _shared_by(row: Row, parts: tl.tensor) -> _Shared:
    lists = row.shortlist + parts * TILE
    maxima = lists + parts * TILE
    return _Shared(lists, maxima, maxima + TILE, maxima + TILE + _MOST_PARTS)


@triton.jit
def _fold_kernel(rows: Rows) -> None:
    """A program takes the same columns of every tile, so that a run of high scores still raises many maxima."""
    row = own_row(rows)
    if row.size > TILE:
        columns = tl.program_id(1) * _FOLDED_COLUMNS + tl.arange(0, _FOLDED_COLUMNS)
        maxima = tl.full((_FOLDED_COLUMNS,), ABSENT, tl.int32)
        for step in span(0, ceil_div(row.size, _FOLDED_TILES * TILE)):
            for tile in tl.static_range(_FOLDED_TILES):
                maxima = tl.maximum(maxima, _load_run(row, (step * _FOLDED_TILES + tile) * TILE + columns)[0])
        tl.store(_shared_by(row, rows.parts).maxima + columns, maxima)


@triton.jit
def _list_kernel(rows: Rows, k: tl.tensor, WARPS: tl.constexpr) -> None:
    row, part = own_row(rows), tl.program_id(1)
    if row.size > TILE:
        shared, tiles = _shared_by(row, rows.parts), ceil_div(row.size, TILE)
        skipped = tiles * part // rows.parts
        size = tl.minimum((tiles * (part + 1) // rows.parts - skipped) * TILE, row.size - skipped * TILE)
        run = Row(row.scores, row.first + skipped * TILE, size, row.worthless, row.shortlist, row.is_listed)
        maxima = tl.load(shared.maxima + tl.arange(0, TILE))
        bound, listed = _list_run(run, maxima, k, shared.lists + part * TILE, WARPS)
        tl.store(shared.counts + part, listed)
        tl.store(shared.bound, bound, part == 0)


@triton.jit
def join_parts(row: Row, parts: tl.tensor, indices: tl.tensor) -> tl.tuple:
    """Like `list_alone`. Each part lists its own ties, so the shortlist may be longer than a tile."""
    shared = _shared_by(row, parts)
    numbers = tl.arange(0, _MOST_PARTS)
    counts = tl.load(shared.counts + numbers, numbers < parts, other=0)
    listed = tl.where(tl.max(counts) <= TILE, tl.sum(counts), -1)
    for tile in span(0, ceil_div(listed, indices.shape[0])):
        places = tile * indices.shape[0] + indices
        sources, end = places, 0
        for part in tl.static_range(_MOST_PARTS - 1):
            end += tl.load(shared.counts + part, part < parts, other=0)
            sources = tl.where(places >= end, places + ((part + 1) * TILE - end), sources)
        tl.store(row.shortlist + places, tl.load(shared.lists + sources, places < listed), places < listed)
    return tl.load(shared.bound), listed
