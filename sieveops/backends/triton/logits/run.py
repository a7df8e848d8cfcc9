"""`indexer_logits`: chooses a kernel, and cuts the rows into groups and splits."""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.elements import ELEMENT_OF_DTYPE
from sieveops.backends.triton.lib.balance import Deal, balanced_deal, count_programs, even_deal
from sieveops.backends.triton.lib.batch_view import BatchView, view_batch
from sieveops.backends.triton.lib.cache_view import format_of, view_cache
from sieveops.backends.triton.lib.chips import Chip, LogitsTile
from sieveops.backends.triton.lib.language import constant
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.shapes import INDEX_DIMS, MAX_INDEX_HEADS, VECTOR_ALIGNMENT, operand_dtype
from sieveops.backends.triton.lib.tensor_view import aligned, realigned, strided
from sieveops.backends.triton.logits.kernels import MOST_ROWS, Logits, Queries, Scoring, general_kernel, tiled_kernel
from sieveops.dispatch import IndexerLogitsCall, IndexerTopkCall

MINUS_INFINITY_BITS = 0xFF800000 - (1 << 32)
_MIN_TILED_HEADS = 32
_RUN = 64

Scorer = Callable[[IndexerLogitsCall | IndexerTopkCall, Device, slice, BatchView, Logits], None]


def indexer_logits(call: IndexerLogitsCall, device: Device) -> None:
    fill_logits(call, device, score)


def fill_logits(call: IndexerLogitsCall, device: Device, scorer: Scorer) -> None:
    rows, width = call.out.shape
    logits = Logits(strided(call.out), 0, width if call.clean else 0, MINUS_INFINITY_BITS)
    scorer(call, device, slice(0, rows), view_batch(call.batch, call.cache, rows), logits)


def tiled_operand(q: Tensor, cache: PagedCache, chip: Chip) -> torch.dtype | None:
    """What the tiled kernel multiplies in, or None if the call needs the general one."""
    fits = q.shape[2] in INDEX_DIMS and q.shape[1] <= MAX_INDEX_HEADS
    return operand_dtype(q.dtype, cache.layout, chip.has_e4m3) if fits else None


def scoring_for(
    q: Tensor, page_size: int, batch: BatchView, operand: torch.dtype, keys: int, tile: LogitsTile
) -> Scoring:
    heads = max(triton.next_power_of_2(q.shape[1]), _MIN_TILED_HEADS)
    rows = 1 if _is_decode(batch) else max(min(tile.group_heads // (heads * operand.itemsize), MOST_ROWS.value), 1)
    query, both = constant(ELEMENT_OF_DTYPE[q.dtype]), constant(ELEMENT_OF_DTYPE[operand])
    return Scoring(query, both, heads, q.shape[2], rows, keys, _run_in_a_page(batch, page_size), tile.stages)


def _is_decode(batch: BatchView) -> bool:
    return bool(batch.has_table and not batch.search_steps and batch.rows_each == 1)


def _run_in_a_page(batch: BatchView, page_size: int) -> int:
    return _RUN if batch.has_table and page_size % _RUN == 0 else 1


def _kernel_name(q: Tensor, cache: PagedCache, batch: BatchView) -> str:
    queries = f"{q.shape[1]} heads of {q.shape[2]} in {ELEMENT_OF_DTYPE[q.dtype].name}"
    keys = f"{cache.format} in runs of {_run_in_a_page(batch, cache.page_size)}"
    return f"{'decode' if _is_decode(batch) else 'prefill'} logits, {queries}, {keys}"


def size_groups(batch: BatchView, scoring: Scoring) -> int:
    """The rows in a group: a divisor of a request's, if that is nearly as many, so that no group straddles two."""
    if batch.has_table and not batch.search_steps:
        sizes = (scoring.rows, max(scoring.rows - 1, 1), min(batch.rows_each, scoring.rows))
        return next((size for size in sizes if batch.rows_each % size == 0), scoring.rows)
    return scoring.rows


def deal_groups(groups: int, batch: BatchView, logits: Logits, keys: int, programs: int) -> Deal:
    """Cuts the groups' keys into splits for about so many programs."""
    tiles = max(triton.cdiv(max(batch.limit, logits.clean_width), keys), 1)
    if groups == 1 or tiles == 1:
        return even_deal(groups, min(programs, tiles))
    return balanced_deal(groups, min(programs, groups * tiles))


def score(
    call: IndexerLogitsCall | IndexerTopkCall, device: Device, rows: slice, batch: BatchView, logits: Logits
) -> None:
    cache, chip, q, weights = call.cache, device.chip, call.q[rows], strided(call.weights[rows])
    count, heads, dim = q.shape
    format, tile = format_of(cache, chip), chip.logits
    if operand := tiled_operand(q, cache, chip):
        tile = device.tile(_kernel_name(q, cache, batch), tile)
        # Alignment must not choose between the kernels, which round differently.
        keys = view_cache(cache, vectorized=cache._alignment == VECTOR_ALIGNMENT)
        scoring = scoring_for(q, cache.page_size, batch, operand, max(tile.keys // operand.itemsize, 64), tile)
        group_rows = size_groups(batch, scoring)
        groups = triton.cdiv(count, group_rows)
        programs, registers = tile.programs, None
        if scoring.rows > 1:
            programs, registers = tile.group_programs, tile.group_registers
            scoring = replace(scoring, stages=tile.group_stages)
        deal = deal_groups(groups, batch, logits, scoring.keys, programs * device.multiprocessors)
        arguments = (Queries(aligned(realigned(q)), weights, heads, count), keys, batch, logits, group_rows, deal)
        options = (tile.warps, scoring.stages, registers)
        device.run(Launch(tiled_kernel, (count_programs(deal),), arguments, (format, scoring), *options))
    else:
        step = 4 * chip.general.keys
        deal = deal_groups(count, batch, logits, step, tile.programs * device.multiprocessors)
        arguments = (Queries(strided(q), weights, heads, count), view_cache(cache), batch, logits, dim, deal)
        constants = (format, ELEMENT_OF_DTYPE[q.dtype], step, chip.general.columns, chip.fp32_precision)
        device.run(Launch(general_kernel, (count_programs(deal),), arguments, constants))
