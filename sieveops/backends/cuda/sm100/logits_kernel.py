"""The indexer's logits for tcgen05, as a persistent kernel.

A program loops over (group of rows, split of their keys) items. TMA brings 128 keys at a time, which are the rows of
an MMA tile, and every row of the group that sees the same keys is scored against them. Memory bounds it at one row a
request, and the ReLU epilogue at many.
"""

import triton
import triton.language as tl

from sieveops.backends.cuda.sm100.boxes import SMALLEST_BOX
from sieveops.backends.cuda.sm100.descriptors import describe
from sieveops.backends.triton.lib.balance import Deal, count_programs
from sieveops.backends.triton.lib.batch_view import BatchView, Context, Tokens, locate
from sieveops.backends.triton.lib.cache_view import CacheView, format_of, load_scales, view_cache
from sieveops.backends.triton.lib.chips import LogitsTile
from sieveops.backends.triton.lib.codec import decode, operand_type
from sieveops.backends.triton.lib.language import narrow, span
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.shapes import operand_dtype
from sieveops.backends.triton.lib.tensor_view import aligned, realigned, strided
from sieveops.backends.triton.logits import run as portable
from sieveops.backends.triton.logits.kernels import Logits, Queries, score_group
from sieveops.dispatch import IndexerLogitsCall, IndexerTopkCall

# A thread holds a whole row of a product, and so every weight of the group.
TILE = LogitsTile(keys=128, warps=4, stages=5, programs=2, group_heads=128)
_ITEMS = 8  # for each multiprocessor


def indexer_logits(call: IndexerLogitsCall, device: Device) -> None:
    portable.fill_logits(call, device, score)


def score(
    call: IndexerLogitsCall | IndexerTopkCall, device: Device, rows: slice, batch: BatchView, logits: Logits
) -> None:
    cache = call.cache
    if cache.num_pages == 0:
        return portable.score(call, device, rows, batch, logits)  # a descriptor cannot be empty
    q = realigned(call.q[rows])
    keys = cache.fields.values.view(q.dtype)
    if not batch.has_table:
        keys = keys.view(1, cache.num_slots, cache.dim)
    box = SMALLEST_BOX if batch.has_table and cache.page_size % TILE.keys else TILE.keys
    operand = operand_dtype(q.dtype, cache.layout, has_e4m3=True)
    assert operand is not None

    scoring = portable.scoring_for(q, cache.page_size, batch, operand, TILE.keys, TILE)
    count, group_rows = q.shape[0], portable.size_groups(batch, scoring)
    groups = triton.cdiv(count, group_rows)
    deal = portable.deal_groups(groups, batch, logits, TILE.keys, _ITEMS * device.multiprocessors)
    items = count_programs(deal)
    queries = Queries(aligned(q), strided(call.weights[rows]), q.shape[1], count)
    arguments = (queries, view_cache(cache), describe(keys, box, cache.dim), batch, logits, group_rows, deal, items)
    grid = (min(items, TILE.programs * device.multiprocessors),)
    constants = (format_of(cache, device.chip), scoring)
    device.run(Launch(_persistent_kernel, grid, arguments, constants, TILE.warps, TILE.stages))


@triton.jit
def _copy_box(cache: CacheView, keys: tl.tensor_descriptor, context: Context, first: tl.tensor) -> tl.tensor:
    """Keys that the row does not see may be anything: each is a row of the product, and spoils no other."""
    page, offset, _ = locate(context, cache.paging, first)
    box = keys.load(
        [tl.where(context.has_table, page, 0), tl.where(context.has_table, offset, context.start + first), 0]
    )
    return box.reshape(box.shape[1], box.shape[2])


@triton.jit
def _stack(upper: tl.tensor, lower: tl.tensor) -> tl.tensor:
    """One tile over another. Columns are joined last, or Triton would store the result transposed, byte by byte."""
    ROWS: tl.constexpr = upper.shape[0]
    PAIRS: tl.constexpr = upper.shape[1] // 2
    upper_even, upper_odd = upper.reshape(ROWS, PAIRS, 2).split()
    lower_even, lower_odd = lower.reshape(ROWS, PAIRS, 2).split()
    even = tl.join(upper_even, lower_even).permute(2, 0, 1)
    return tl.join(even, tl.join(upper_odd, lower_odd).permute(2, 0, 1)).reshape(2 * ROWS, 2 * PAIRS)


@triton.jit
def _copy_keys(
    cache: CacheView,
    keys: tl.tensor_descriptor,
    tokens: Tokens,
    context: Context,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    SCORING: tl.constexpr,
) -> tl.tensor:
    tile = _copy_box(cache, keys, context, first)
    if tile.shape[0] < SCORING.keys:
        tile = _stack(tile, _copy_box(cache, keys, context, first + tile.shape[0]))
    if FORMAT.group:
        groups = tl.arange(0, SCORING.dim)[None, :] // FORMAT.group
        scales = tl.zeros(tile.shape, tl.float32)
        for group in tl.static_range(tile.shape[1] // FORMAT.group):
            scale = decode(load_scales(cache, tokens, group, tokens.valid, FORMAT), FORMAT.scale, False)
            scales = tl.where(groups == group, scale[:, None], scales)
        tile = narrow(tile.to(tl.float16).to(tl.float32) * scales, operand_type(SCORING.operand))
    return tile


@triton.jit
def _persistent_kernel(
    queries: Queries,
    cache: CacheView,
    keys: tl.tensor_descriptor,
    batch: BatchView,
    logits: Logits,
    group_rows: tl.tensor,
    deal: Deal,
    items: tl.tensor,
    FORMAT: tl.constexpr,
    SCORING: tl.constexpr,
) -> None:
    for item in span(tl.program_id(0), items, tl.num_programs(0)):
        score_group(queries, cache, keys, batch, logits, group_rows, deal, item, _copy_keys, FORMAT, SCORING)
