"""`topk`: one program a row, bound by the latency of its two passes over the scores.

A long row is first folded into one tile of maxima. Their k-th largest is a lower bound on the row's, and little more
than k scores reach it, so a second pass lists those and the exact selection runs on the list, in registers. Should
the list overflow, the selection runs on the row itself, which is slower and as exact.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops.backends.triton._batch_view import BatchView, sight_of, view_windows
from sieveops.backends.triton._indices import row_of
from sieveops.backends.triton._language import MINUS_INFINITY, blocks, only_if, span, widen
from sieveops.backends.triton._launch import Device, Launch, Strided, strided
from sieveops.backends.triton._selection import (
    ABSENT,
    TILE,
    UNRANKED,
    find_threshold,
    key_of,
    tile_indices,
    write_winners,
)
from sieveops.dispatch import IndexerTopkCall, TopkCall

UNSEEN_BITS = tl.constexpr(-1)  # a NaN that no logit is, for a position that its row does not see
_LARGEST_LISTED_K = TILE.value // 2


class _Row(NamedTuple):
    """Entry i of `size` is position `first + i`, or `shortlist[i]` once `is_listed`."""

    scores: Any
    first: Any
    size: Any
    worthless: Any
    shortlist: Any
    is_listed: Any


def topk(call: TopkCall, device: Device) -> None:
    num_rows, width = call.scores.shape
    windows = view_windows(call.lengths, call.column_starts, call.scores.device)
    for rows in row_runs(num_rows, call.scratch_bytes, shortlist_bytes(width, call.k)):
        pick(call, device, call.scores[rows], rows, windows, ABSENT.value)


def row_runs(num_rows: int, budget: int, bytes_each: int) -> Iterator[slice]:
    """Even runs of rows whose scratch fits the budget, or single rows."""
    count = triton.cdiv(num_rows, max(budget // bytes_each, 1)) if bytes_each else 1
    step = triton.cdiv(num_rows, count)
    return (slice(first, min(first + step, num_rows)) for first in range(0, num_rows, step))


def shortlist_bytes(width: int, k: int) -> int:
    """The scratch that `pick` takes for each row."""
    return 4 * TILE.value if width > TILE.value and k <= _LARGEST_LISTED_K else 0


def pick(
    call: TopkCall | IndexerTopkCall, device: Device, scores: Tensor, rows: slice, windows: BatchView, worthless: int
) -> None:
    """Fills `rows` of the results from `scores`, which holds just those. NaN and -inf get the key `worthless`."""
    count, width = scores.shape
    shortlists = scores.new_empty((count, shortlist_bytes(width, call.k) // 4), dtype=torch.int32)
    out_scores = scores.new_empty((0, 0), dtype=torch.float32) if call.out_scores is None else call.out_scores
    sources = (strided(scores), width, windows, rows.start, worthless, shortlists, shortlists.shape[1])
    results = (call.k, strided(call.out), strided(out_scores), int(call.out_scores is not None))
    warps = device.chip.topk_warps
    device.run(Launch(_topk_kernel, (count,), (*sources, *results), (warps,), warps))


@triton.jit
def _load_keys(row: _Row, positions: tl.tensor, inside: tl.tensor) -> tl.tuple:
    bits = widen(tl.load(row.scores + positions, inside, other=0)).to(tl.int32, bitcast=True)
    return tl.where(inside & (bits != UNSEEN_BITS), key_of(bits, row.worthless), ABSENT), positions


@triton.jit
def _load_run(row: _Row, indices: tl.tensor) -> tl.tuple:
    return _load_keys(row, row.first + indices, indices < row.size)


@triton.jit
def _load_positions(row: _Row, indices: tl.tensor) -> tl.tuple:
    inside = indices < row.size
    return _load_keys(
        row, tl.load(row.shortlist + indices, only_if(row.is_listed, inside), other=row.first + indices), inside
    )


@triton.jit
def _topk_kernel(
    scores: Strided,
    width: tl.tensor,
    windows: BatchView,
    first_row: tl.tensor,
    worthless: tl.tensor,
    shortlists: tl.tensor,
    capacity: tl.tensor,
    k: tl.tensor,
    out: Strided,
    out_scores: Strided,
    wants_scores: tl.tensor,
    WARPS: tl.constexpr,
) -> None:
    number = first_row + tl.program_id(0)
    sight = sight_of(windows, number)
    start = sight.start.to(tl.int64)
    first = tl.maximum(-start, 0)
    size = tl.maximum(tl.minimum(sight.length.to(tl.int64), width - start) - first, 0).to(tl.int32)
    origin = row_of(scores, tl.program_id(0)) + start
    shortlist = shortlists + tl.program_id(0).to(tl.int64) * capacity
    indices = tile_indices(WARPS)

    lowest = tl.full((), UNRANKED, tl.int32)
    listed = capacity + 1
    if (size > TILE) & (capacity > 0):
        whole = _Row(origin, first.to(tl.int32), size, worthless, shortlist, size < 0)
        maxima = _load_run(whole, indices)[0]
        for tile in span(1, blocks(size, TILE)):
            maxima = tl.maximum(maxima, _load_run(whole, tile * TILE + indices)[0])
        lowest = find_threshold(maxima, whole, 0, indices, lowest, k, TILE // 16, _load_run)[0]
        # One tie more than k keeps it visible that the row does not fit whole.
        listed = write_winners(whole, size, indices, lowest, k + 1, shortlist, capacity, _load_run, WARPS)
        tl.debug_barrier()

    is_listed = listed <= capacity
    size = tl.where(is_listed, listed, size)
    row = _Row(origin, first.to(tl.int32), size, worthless, shortlist, is_listed)
    keys = _load_positions(row, indices)[0]
    threshold, reached, ties = find_threshold(keys, row, size, indices, lowest, k, 0, _load_positions)
    ties = tl.where((threshold == UNRANKED) & (reached > k), 0, ties)
    picks = row_of(out, number)
    count = write_winners(row, size, indices, threshold, ties, picks, k, _load_positions, WARPS)

    tl.debug_barrier()
    STEP: tl.constexpr = 128 * WARPS
    for block in span(tl.where(wants_scores != 0, 0, count // STEP), blocks(k, STEP)):
        columns = block * STEP + tl.arange(0, STEP)
        tl.store(picks + columns, -1, (columns >= count) & (columns < k))
        if wants_scores != 0:
            positions = tl.load(picks + columns, columns < count, other=0)
            chosen = widen(tl.load(origin + positions, columns < count, other=0))
            tl.store(
                row_of(out_scores, number) + columns, tl.where(columns < count, chosen, MINUS_INFINITY), columns < k
            )
