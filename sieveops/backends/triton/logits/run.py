"""`indexer_logits` and the fused `indexer_topk`: chooses a kernel, and cuts the rows into groups and shares."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import triton
from torch import Tensor

from sieveops.backends.triton.lib.batch_view import BatchView, view_batch
from sieveops.backends.triton.lib.cache_view import codec_of, view_cache
from sieveops.backends.triton.lib.chips import LogitsTile
from sieveops.backends.triton.lib.language import DTYPES
from sieveops.backends.triton.lib.launch import Device, Launch, aligned, realigned, strided
from sieveops.backends.triton.lib.shapes import INDEX_DIMS, VECTOR_ALIGNMENT, operand_dtype
from sieveops.backends.triton.logits.kernels import Logits, Queries, Scoring, general_kernel, tiled_kernel
from sieveops.backends.triton.topk import run as topk
from sieveops.backends.triton.topk.selection import UNRANKED
from sieveops.backends.triton.topk.shortlist import UNSEEN_BITS
from sieveops.dispatch import IndexerLogitsCall, IndexerTopkCall

MINUS_INFINITY_BITS = 0xFF800000 - (1 << 32)
_MIN_TILED_HEADS, _MAX_TILED_HEADS = 32, 128
_MAX_GROUP = 4
_RUN = 64
_MAX_GRID_Y = 65535
_LINE = 32  # logits in a cache line

Scorer = Callable[[IndexerLogitsCall | IndexerTopkCall, Device, slice, BatchView, Logits], None]


def indexer_logits(call: IndexerLogitsCall, device: Device) -> None:
    fill_logits(call, device, score)


def indexer_topk(call: IndexerTopkCall, device: Device) -> None:
    windows = view_batch(call.batch, call.cache, call.q.shape[0])._replace(has_starts=0)
    for rows, scores in scored_runs(call, device, score, UNSEEN_BITS.value):
        spare_bytes = _usable_bytes(call) - scores.untyped_storage().nbytes()
        topk.pick(call, device, scores, rows, windows, UNRANKED.value, spare_bytes)


def _usable_bytes(call: IndexerTopkCall) -> int:
    """Leaves room for the allocator's rounding."""
    return call.max_workspace_bytes * 15 // 16


def fill_logits(call: IndexerLogitsCall, device: Device, scorer: Scorer) -> None:
    rows, width = call.out.shape
    logits = Logits(strided(call.out), 0, width if call.clean else 0, MINUS_INFINITY_BITS)
    scorer(call, device, slice(0, rows), view_batch(call.batch, call.cache, rows), logits)


def scored_runs(
    call: IndexerTopkCall, device: Device, scorer: Scorer, unseen_bits: int
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows that fit the workspace, each with its logits, which the next run's overwrite."""
    num_rows, heads, dim = call.q.shape
    batch = view_batch(call.batch, call.cache, num_rows)
    width = triton.cdiv(batch.limit, _LINE) * _LINE
    # Beside the logits there is first a copy of a misaligned query, and then the selection's scratch.
    row_bytes = 4 * width + max(heads * dim * call.q.itemsize, topk.shortlist_bytes(width, call.k))
    runs = list(topk.row_runs(num_rows, _usable_bytes(call), row_bytes))
    scratch = call.weights.new_empty((runs[0].stop, width))
    for rows in runs:
        scores = scratch[: rows.stop - rows.start]
        scorer(call, device, rows, batch, Logits(strided(scores), rows.start, 0, unseen_bits))
        yield rows, scores


def scoring_for(
    q: Tensor, page_size: int, batch: BatchView, operand: torch.dtype, keys: int, tile: LogitsTile
) -> Scoring:
    heads = max(triton.next_power_of_2(q.shape[1]), _MIN_TILED_HEADS)
    is_decode = batch.has_table and not batch.search_steps and batch.rows_each == 1
    rows = 1 if is_decode else max(min(tile.group_heads // (heads * operand.itemsize), _MAX_GROUP), 1)
    run = _RUN if batch.has_table and page_size % _RUN == 0 else 1
    return Scoring(DTYPES[q.dtype], DTYPES[operand], heads, q.shape[2], rows, keys, run, tile.stages)


def size_groups(batch: BatchView, scoring: Scoring) -> int:
    """The rows in a group: a divisor of a request's, if that is nearly as many, so that no group straddles two."""
    if batch.has_table and not batch.search_steps:
        sizes = (scoring.rows, max(scoring.rows - 1, 1), min(batch.rows_each, scoring.rows))
        return next((size for size in sizes if batch.rows_each % size == 0), scoring.rows)
    return scoring.rows


def count_shares(groups: int, batch: BatchView, logits: Logits, keys: int, programs: int) -> int:
    """Into how many shares to cut each group's keys, for at most `programs` in all."""
    tiles = triton.cdiv(max(batch.limit, logits.clean_width), keys)
    return max(min(programs // groups, tiles, _MAX_GRID_Y), 1)


def score(
    call: IndexerLogitsCall | IndexerTopkCall, device: Device, rows: slice, batch: BatchView, logits: Logits
) -> None:
    cache, chip, q, weights = call.cache, device.chip, call.q[rows], strided(call.weights[rows])
    count, heads, dim = q.shape
    operand, codec, tile = operand_dtype(q.dtype, cache.layout, chip.has_e4m3), codec_of(cache, chip), chip.logits
    if operand and dim in INDEX_DIMS and heads <= _MAX_TILED_HEADS:
        # Alignment must not choose between the kernels, which round differently.
        keys = view_cache(cache, vectorized=cache._alignment == VECTOR_ALIGNMENT)
        scoring = scoring_for(q, cache.page_size, batch, operand, max(tile.keys // operand.itemsize, 64), tile)
        group_rows = size_groups(batch, scoring)
        groups = triton.cdiv(count, group_rows)
        programs, registers = tile.programs, None
        if scoring.rows > 1:
            programs, registers = tile.group_programs, tile.group_registers
            scoring = replace(scoring, stages=tile.group_stages)
        grid = (groups, count_shares(groups, batch, logits, scoring.keys, programs * device.multiprocessors))
        arguments = (Queries(aligned(realigned(q)), weights, heads, count), keys, batch, logits, group_rows)
        device.run(Launch(tiled_kernel, grid, arguments, (codec, scoring), tile.warps, scoring.stages, registers))
    else:
        step = 4 * chip.general.keys
        grid = (count, count_shares(count, batch, logits, step, tile.programs * device.multiprocessors))
        arguments = (Queries(strided(q), weights, heads, count), view_cache(cache), batch, logits, dim)
        constants = (codec, DTYPES[q.dtype], step, chip.general.columns, chip.fp32_precision)
        device.run(Launch(general_kernel, grid, arguments, constants))
