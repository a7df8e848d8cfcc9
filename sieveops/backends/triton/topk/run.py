"""`topk`: one program selects each row's picks, in registers.

A long row is first narrowed down to a shortlist. Should that overflow, the selection runs on the row itself, which is
slower and as exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops._data.chunks import runs_within
from sieveops.backends.triton.lib.batch_view import BatchView, view_windows
from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, only_if, span, widen
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.selection import ABSENT, TILE, UNRANKED, find_threshold, tile_indices, write_winners
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided
from sieveops.backends.triton.topk import shortlist
from sieveops.backends.triton.topk.shortlist import Row, Rows, join_parts, list_alone, load_keys, own_row
from sieveops.dispatch import IndexerTopkCall, TopkCall


def topk(call: TopkCall, device: Device) -> None:
    num_rows, width = call.scores.shape
    windows = view_windows(call.lengths, call.column_starts, call.scores.device)
    for rows in runs_within(num_rows, call.scratch_bytes, shortlist_bytes(width, call.k)):
        pick(call, device, call.scores[rows], rows, windows, ABSENT.value, call.scratch_bytes)


def shortlist_bytes(width: int, k: int) -> int:
    """The least scratch that `pick` takes for each row."""
    return 4 * shortlist.scratch_size(width, k)


def pick(
    call: TopkCall | IndexerTopkCall,
    device: Device,
    scores: Tensor,
    run: slice,
    windows: BatchView,
    worthless: int,
    scratch_bytes: int,
) -> None:
    """Fills a run of the results' rows from `scores`, which holds just those."""
    count, width = scores.shape
    parts = shortlist.count_parts(device, count, width, call.k, scratch_bytes)
    scratch = scores.new_empty((count, shortlist.scratch_size(width, call.k, parts)), dtype=torch.int32)
    rows = Rows(strided(scores), width, windows, run.start, worthless, scratch, scratch.shape[1], parts)
    if parts > 1:
        shortlist.list_in_parts(device, rows, count, call.k)
    out_scores = scores.new_empty((0, 0), dtype=torch.float32) if call.out_scores is None else call.out_scores
    results = (call.k, strided(call.out), strided(out_scores), int(call.out_scores is not None))
    warps = device.chip.topk_warps
    device.run(Launch(_topk_kernel, (count,), (rows, *results), (warps,), warps))


@triton.jit
def _load_positions(row: Row, indices: tl.tensor) -> tl.tuple:
    inside = indices < row.size
    return load_keys(
        row, tl.load(row.shortlist + indices, only_if(row.is_listed, inside), other=row.first + indices), inside
    )


@triton.jit
def _topk_kernel(
    rows: Rows, k: tl.tensor, out: Strided, out_scores: Strided, wants_scores: tl.tensor, WARPS: tl.constexpr
) -> None:
    number, whole, indices = rows.first + tl.program_id(0), own_row(rows), tile_indices(WARPS)
    half_tile = tile_indices(WARPS, TILE // 2)  # which most shortlists fit
    lowest, listed = tl.full((), UNRANKED, tl.int32), tl.full((), -1, tl.int32)
    if (whole.size > TILE) & (rows.scratch_size > 0):
        if rows.parts > 1:
            lowest, listed = join_parts(whole, rows.parts, half_tile)
        else:
            lowest, listed = list_alone(whole, k, WARPS)
        tl.debug_barrier()

    size = tl.where(listed >= 0, listed, whole.size)
    row = Row(whole.scores, whole.first, size, whole.worthless, whole.shortlist, listed >= 0)
    keys = _load_positions(row, indices)[0]
    threshold, reached, ties = find_threshold(keys, row, size, indices, lowest, k, 0, _load_positions)
    ties = tl.where((threshold == UNRANKED) & (reached > k), 0, ties)
    picks = row_of(out, number)
    count = write_winners(row, size, half_tile, threshold, ties, picks, k, _load_positions, WARPS)

    tl.debug_barrier()
    STEP: tl.constexpr = 128 * WARPS
    for block in span(tl.where(wants_scores != 0, 0, count // STEP), ceil_div(k, STEP)):
        columns = block * STEP + tl.arange(0, STEP)
        tl.store(picks + columns, -1, (columns >= count) & (columns < k))
        if wants_scores != 0:
            positions = tl.load(picks + columns, columns < count, other=0)
            chosen = widen(tl.load(row.scores + positions, columns < count, other=0))
            tl.store(
                row_of(out_scores, number) + columns, tl.where(columns < count, chosen, MINUS_INFINITY), columns < k
            )
