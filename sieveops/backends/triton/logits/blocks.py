"""`block_logits`: a program scores one split of a row's listed blocks, to the same bits as `indexer_logits`.

No two rows are known to share a key, so reading the keys is the bound.
"""

from dataclasses import replace

import triton
import triton.language as tl

from sieveops._data.elements import ELEMENT_OF_DTYPE
from sieveops._ops.block_logits import BlockLogitsCall
from sieveops.backends.triton.lib.batch_view import BatchView, context_of, locate, view_batch
from sieveops.backends.triton.lib.cache_view import CacheView, format_of, view_cache
from sieveops.backends.triton.lib.candidates import BlockList, positions_of, view_blocks
from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, span, split_range
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT
from sieveops.backends.triton.lib.tensor_view import Strided, aligned, realigned, row_of, strided
from sieveops.backends.triton.logits.kernels import Queries, general_logits, load_query, tiled_logits
from sieveops.backends.triton.logits.run import scoring_for, tiled_operand


def block_logits(call: BlockLogitsCall, device: Device) -> None:
    q, cache, chip, tile = call.q, call.cache, device.chip, device.chip.logits
    (rows, heads, dim), width = q.shape, call.out.shape[1]
    batch, weights = view_batch(call.batch, cache, rows), strided(call.weights)
    cells = (batch, view_blocks(call.blocks, call.block_size, call.batch), strided(call.out), width)

    def grid(keys: int) -> tuple[int, int]:
        return rows, max(min(tile.programs * device.multiprocessors // rows, triton.cdiv(width, keys)), 1)

    if operand := tiled_operand(q, cache, chip):
        scoring = scoring_for(q, cache.page_size, batch, operand, max(tile.keys // operand.itemsize, 64), tile)
        keys = view_cache(cache, vectorized=cache._alignment == VECTOR_ALIGNMENT)
        arguments = (Queries(aligned(realigned(q)), weights, heads, rows), keys, *cells)
        constants = (format_of(cache, chip), replace(scoring, rows=1, run=1))
        device.run(Launch(tiled_kernel, grid(scoring.keys), arguments, constants, tile.warps, scoring.stages))
    else:
        step = 4 * chip.general.keys
        operands = (Queries(strided(q), weights, heads, rows), view_cache(cache))
        options = (format_of(cache, chip), ELEMENT_OF_DTYPE[q.dtype], step, chip.general.columns, chip.fp32_precision)
        device.run(Launch(general_kernel, grid(step), (*operands, *cells, dim), options))


@triton.jit
def tiled_kernel(
    queries: Queries,
    cache: CacheView,
    batch: BatchView,
    listed: BlockList,
    out: Strided,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    SCORING: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    context, query = context_of(batch, row), load_query(queries, row, FORMAT, SCORING)
    begin, end = split_range(ceil_div(width, SCORING.keys), tl.program_id(1), tl.num_programs(1))
    for tile in span(begin, end, num_stages=SCORING.stages):
        columns = tile * SCORING.keys + tl.arange(0, SCORING.keys)
        tokens = locate(context, cache.paging, positions_of(listed, row, columns, columns < width))
        logits = tiled_logits(query, cache, tokens, FORMAT, SCORING)
        tl.store(row_of(out, row) + columns, tl.where(tokens.valid, logits, MINUS_INFINITY), columns < width)


@triton.jit
def general_kernel(
    queries: Queries,
    cache: CacheView,
    batch: BatchView,
    listed: BlockList,
    out: Strided,
    width: tl.tensor,
    dim: tl.tensor,
    FORMAT: tl.constexpr,
    QUERY: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    context = context_of(batch, row)
    begin, end = split_range(ceil_div(width, KEYS), tl.program_id(1), tl.num_programs(1))
    for tile in span(begin, end):
        columns = tile * KEYS + tl.arange(0, KEYS)
        tokens = locate(context, cache.paging, positions_of(listed, row, columns, columns < width))
        logits = general_logits(queries, row, dim, cache, tokens, FORMAT, QUERY, COLUMNS, PRECISION)
        tl.store(row_of(out, row) + columns, tl.where(tokens.valid, logits, MINUS_INFINITY), columns < width)
