"""The steps around `topk` that keep a row's ends and pick by blocks: `force_ends`, `mark_logits`, `resolve_picks`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops._ops.force_ends import ForceEndsCall
from sieveops._ops.mark_logits import MarkLogitsCall
from sieveops._ops.resolve_picks import ResolvePicksCall
from sieveops.backends.triton.lib.batch_view import BatchView, context_of, locate, view_batch, view_paging, view_windows
from sieveops.backends.triton.lib.candidates import first_positions, positions_of, view_blocks
from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, narrow, only_if, span, split_range
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided

_INFINITY = tl.constexpr(float("inf"))
_COLUMNS = tl.constexpr(2048)
_BLOCKS, _OFFSETS = tl.constexpr(256), tl.constexpr(8)
_PROGRAMS = 8  # for each multiprocessor


class _Candidates(NamedTuple):
    logits: Any
    width: Any
    batch: Any
    paging: Any
    listed: Any


class _Kept(NamedTuple):
    """`keep_from` is a stand-in unless it `is_by_row`."""

    is_any: Any
    first: Any
    last: Any
    keep_from: Any
    is_by_row: Any


def _candidates_of(call: MarkLogitsCall | ResolvePicksCall) -> _Candidates:
    rows, width = call.logits.shape
    batch, listed = view_batch(call.batch, call.cache, rows), view_blocks(call.within, call.block_size, call.batch)
    return _Candidates(strided(call.logits), width, batch, view_paging(call.cache), listed)


def _split_rows(device: Device, rows: int, tiles: int) -> tuple[int, int]:
    return rows, max(min(_PROGRAMS * device.multiprocessors // rows, tiles), 1)


def force_ends(call: ForceEndsCall, device: Device) -> None:
    rows, width = call.scores.shape
    windows = view_windows(call.lengths, call.column_starts, call.device)
    arguments = (strided(call.scores), strided(call.copy), width, windows, call.keep_first, call.keep_last)
    device.run(Launch(_force_kernel, _split_rows(device, rows, triton.cdiv(width, _COLUMNS.value)), arguments))


def mark_logits(call: MarkLogitsCall, device: Device) -> None:
    rows, width = call.logits.shape
    keep_from = call.out if call.keep_from is None else call.keep_from
    kept = _Kept(int(call.keeps), call.keep_first, call.keep_last, keep_from, int(call.keep_from is not None))
    scores = strided(call.logits if call.out_blocks is None else call.out_blocks)
    arguments = (_candidates_of(call), kept, strided(call.out), scores, int(call.out_blocks is not None))
    grid = _split_rows(device, rows, triton.cdiv(width, _BLOCKS.value * call.block_size))
    device.run(Launch(_mark_kernel, grid, arguments))


def resolve_picks(call: ResolvePicksCall, device: Device) -> None:
    rows, k = call.columns.shape
    scores = strided(call.logits if call.out_scores is None else call.out_scores)
    results = (strided(call.out), scores, int(call.out_scores is not None))
    device.run(Launch(_resolve_kernel, (rows,), (_candidates_of(call), strided(call.columns), k, *results), warps=8))


@triton.jit
def _force_kernel(
    scores: Strided, copy: Strided, width: tl.tensor, windows: BatchView, keep_first: tl.tensor, keep_last: tl.tensor
) -> None:
    row = tl.program_id(0)
    window = context_of(windows, row)
    first = tl.maximum(window.start, 0)
    size = tl.maximum(tl.minimum(window.start.to(tl.int64) + window.length, width) - first, 0).to(tl.int32)
    raised = narrow(tl.full((_COLUMNS,), _INFINITY, tl.float32), scores.base.dtype.element_ty)
    begin, end = split_range(ceil_div(size, _COLUMNS), tl.program_id(1), tl.num_programs(1))
    for tile in span(begin, end):
        ranks = tile * _COLUMNS + tl.arange(0, _COLUMNS)
        cells = tl.load(row_of(scores, row) + first + ranks, ranks < size)
        is_kept = (ranks < keep_first) | (ranks >= size - keep_last)
        tl.store(row_of(copy, row) + first + ranks, tl.where(is_kept, raised, cells), ranks < size)


@triton.jit
def _mark_kernel(candidates: _Candidates, kept: _Kept, counts: Strided, scores: Strided, wants: tl.tensor) -> None:
    """A program takes a split of one row's blocks. `wants` says whether their scores are asked for."""
    row, listed, size = tl.program_id(0), candidates.listed, candidates.listed.block_size
    context = context_of(candidates.batch, row)
    count = tl.where(listed.is_given != 0, candidates.width, tl.minimum(context.length, candidates.width))
    num_blocks = ceil_div(count, size)
    if tl.program_id(1) == 0:
        tl.store(counts.base + row, count)
        tl.store(counts.base + counts.outer + row, num_blocks)
    keep_from = tl.load(kept.keep_from + row, kept.is_by_row != 0, other=context.length - kept.last)
    begin, end = split_range(ceil_div(num_blocks, _BLOCKS), tl.program_id(1), tl.num_programs(1))
    for tile in span(begin, end):
        numbers = tile * _BLOCKS + tl.arange(0, _BLOCKS)
        firsts, columns = first_positions(listed, row, numbers, numbers < num_blocks), numbers.to(tl.int64) * size
        sizes = tl.minimum(tl.minimum(context.length - firsts, count - columns), size)
        sizes = tl.where(firsts >= 0, tl.maximum(sizes, 0), 0).to(tl.int32)
        best = tl.where((sizes > 0) & (firsts + sizes == context.length), _INFINITY, MINUS_INFINITY)
        keeps = 0
        if kept.is_any != 0:
            keeps = tl.max(((sizes > 0) & ((firsts < kept.first) | (firsts + sizes > keep_from))).to(tl.int32))
        for part in span(0, tl.where((wants | keeps) != 0, ceil_div(tl.minimum(size, count), _OFFSETS), 0)):
            offsets = (part * _OFFSETS + tl.arange(0, _OFFSETS))[None, :]
            cells, inside = row_of(candidates.logits, row) + columns[:, None] + offsets, offsets < sizes[:, None]
            logits = tl.load(cells, only_if(wants != 0, inside), other=MINUS_INFINITY)
            if keeps != 0:
                positions = firsts.to(tl.int32)[:, None] + offsets
                is_kept = inside & ((positions < kept.first) | (positions >= keep_from))
                is_kept = locate(context, candidates.paging, tl.where(is_kept, positions, -1)).valid
                logits = tl.where(is_kept, _INFINITY, logits)
                tl.store(cells, logits, is_kept)
            best = tl.maximum(best, tl.max(tl.where(logits == logits, logits, MINUS_INFINITY), 1))
        tl.store(row_of(scores, row) + numbers, best, only_if(wants != 0, numbers < num_blocks))


@triton.jit
def _resolve_kernel(
    candidates: _Candidates, picked: Strided, k: tl.tensor, out: Strided, scores: Strided, wants_scores: tl.tensor
) -> None:
    """A row that may be short is written as if it were, and written again if it turns out to see more than k."""
    row, listed = tl.program_id(0), candidates.listed
    logits, seen, is_short = row_of(candidates.logits, row), 0, tl.load(row_of(picked, row) + k - 1) < 0
    if is_short:
        context, start = context_of(candidates.batch, row), 0
        count = tl.where(listed.is_given != 0, candidates.width, tl.minimum(context.length, candidates.width))
        while (start < count) & (seen <= k):
            columns = start + tl.arange(0, _COLUMNS)
            positions = positions_of(listed, row, columns, tl.arange(0, _COLUMNS) < count - start)
            valid = locate(context, candidates.paging, positions).valid
            places = seen + tl.cumsum(valid.to(tl.int32), 0) - 1
            fits = valid & (places < k)
            tl.store(row_of(out, row) + places, positions, fits)
            fits = only_if(wants_scores != 0, fits)
            tl.store(row_of(scores, row) + places, tl.load(logits + columns, fits), fits)
            seen, start = seen + tl.sum(valid.to(tl.int32)), start + tl.minimum(count - start, _COLUMNS)
        is_short = seen <= k
        tl.debug_barrier()
    first = tl.where(is_short, seen, 0)
    for tile in span(0, ceil_div(k - first, _COLUMNS)):
        places = first + tile * _COLUMNS + tl.arange(0, _COLUMNS)
        columns = tl.load(row_of(picked, row) + places, only_if(is_short == 0, places < k), other=-1)
        present = (columns >= 0) & (columns < candidates.width)
        tl.store(row_of(out, row) + places, positions_of(listed, row, columns, present), places < k)
        chosen = tl.load(logits + columns, only_if(wants_scores != 0, present), other=MINUS_INFINITY)
        tl.store(row_of(scores, row) + places, chosen, only_if(wants_scores != 0, places < k))
