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
from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, load_float, only_if, span, widen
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
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided
from sieveops.backends.triton.topk import shortlist
from sieveops.backends.triton.topk.shortlist import UNSEEN_BITS, Row, Rows, narrow_down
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
    scratch = scores.new_empty((count, shortlist.scratch_size(width, call.k)), dtype=torch.int32)
    sharing = shortlist.plan_sharing(device, scores, call.k, bool(windows.has_lengths), scratch_bytes - scratch.nbytes)
    rows = Rows(strided(scores), width, windows, run.start, count, worthless, scratch, scratch.shape[1], sharing)
    if sharing.budget:
        shortlist.list_in_parts(device, rows, call.k)
    out_scores = scores.new_empty((0, 0), dtype=torch.float32) if call.out_scores is None else call.out_scores
    results = (call.k, strided(call.out), strided(out_scores), int(call.out_scores is not None))
    warps = device.chip.topk_warps
    device.run(Launch(_topk_kernel, (count,), (rows, *results), (warps,), warps))


@triton.jit
def _load_positions(row: Row, first: tl.tensor, indices: tl.tensor) -> tl.tuple:
    inside, unlisted = indices < row.size - first, row.first + first + indices
    positions = tl.load(row.shortlist + first + indices, only_if(row.is_listed, inside), other=unlisted)
    unseen = tl.full(indices.shape, UNSEEN_BITS, tl.int32).to(tl.float32, bitcast=True)  # in 16 bits, any NaN will do
    bits = load_float(row.scores + positions, inside, unseen).to(tl.int32, bitcast=True)
    return tl.where(bits != UNSEEN_BITS, key_of(bits, row.worthless), ABSENT), positions


@triton.jit
def _find_cut(row: Row, indices: tl.tensor, bound: tl.tensor, k: tl.tensor) -> tl.tuple:
    return find_threshold(_load_positions(row, 0, indices)[0], row, row.size, indices, bound, k, 0, _load_positions)


@triton.jit
def _topk_kernel(
    rows: Rows, k: tl.tensor, out: Strided, out_scores: Strided, wants_scores: tl.tensor, WARPS: tl.constexpr
) -> None:
    row, bound = narrow_down(rows, tl.program_id(0), k, WARPS)
    number, size = rows.first + tl.program_id(0), row.size
    half_tile = tile_indices(WARPS, TILE // 2)  # which most shortlists fit
    if size <= TILE // 2:
        threshold, reached, ties = _find_cut(row, half_tile, bound, k)
    else:
        threshold, reached, ties = _find_cut(row, tile_indices(WARPS), bound, k)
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
