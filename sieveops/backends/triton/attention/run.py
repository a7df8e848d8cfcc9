"""`sparse_attention`: chooses a kernel for each cache, splits the keys, and joins the splits."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.chunks import even_runs
from sieveops._data.elements import ELEMENT_OF_DTYPE
from sieveops._data.key_source import KeySource
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES
from sieveops.backends.triton.attention.join import join_splits
from sieveops.backends.triton.attention.kernels import GENERAL_HEADS, LISTED, Tiling, general_kernel, tiled_kernel
from sieveops.backends.triton.attention.results import Partials, Results
from sieveops.backends.triton.attention.tasks import MAX_SHORT_SPLITS, MIN_SPLIT, Picks, Schedule
from sieveops.backends.triton.lib.balance import Deal, balanced_deal, count_programs, count_slots, even_deal
from sieveops.backends.triton.lib.batch_view import view_batch
from sieveops.backends.triton.lib.cache_view import format_of, view_cache
from sieveops.backends.triton.lib.chips import AttentionTile, AttentionTiles
from sieveops.backends.triton.lib.language import DTYPES
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.shapes import MAX_FRONT, tiling_objections
from sieveops.backends.triton.lib.softmax import LOG2_E
from sieveops.backends.triton.lib.tensor_view import aligned, is_aligned, realigned, strided
from sieveops.dispatch import SparseAttentionCall

_MIN_FRONT = 64
_BALANCED_WAVES = 2  # with more, no row of k indices is much of the whole


class Plan(NamedTuple):
    """How one cache is attended to. `launch` takes the number of tasks, their lists, and the shared arguments."""

    head_blocks: int
    resident: int  # how many splits of rows the GPU holds at once
    vectorized: bool
    launch: Callable[[int, Tensor, tuple[Any, ...]], Launch]


Planner = Callable[[SparseAttentionCall, KeySource, Device], Plan]


def sparse_attention(call: SparseAttentionCall, device: Device) -> None:
    run_attention(call, device, _plan)


def run_attention(call: SparseAttentionCall, device: Device, planner: Planner) -> None:
    num_rows, heads, value_dim = call.out.shape
    sources, padded = call.sources, triton.cdiv(value_dim, 4) * 4
    plans = [planner(call, source, device) for source in sources]
    vectorized = any(plan.vectorized for plan in plans)
    out = call.out if not vectorized or is_aligned(call.out) else call.out.new_empty(call.out.shape)
    unused = out.new_empty((0, 0), dtype=torch.float32)
    results = _view_results(call, (aligned if vectorized else strided)(out), unused)
    listed = min(max(map(_most_keys, sources)), LISTED.value)

    def schedule(count: int) -> tuple[list[Schedule], int, int]:
        """For a run of rows: the launches, and the slots and lists that they take."""
        deals = [_deal_rows(call, source, plan, count) for source, plan in zip(sources, plans, strict=True)]
        ends = list(accumulate(map(count_programs if len(deals) > 1 else count_slots, deals), initial=0))
        tasks = max(count_programs(deal) * plan.head_blocks for deal, plan in zip(deals, plans, strict=True))
        return [Schedule(deal, number, ends[number]) for number, deal in enumerate(deals)], ends[-1], tasks

    longest = num_rows
    _, slots, tasks = schedule(longest)
    while longest > 1 and 4 * (slots * heads * (padded + 4) + tasks * listed) > DEFAULT_SCRATCH_BYTES:
        longest = triton.cdiv(longest, 2)
        _, slots, tasks = schedule(longest)
    sums = unused.new_empty((slots, heads, padded + 4))
    lists, ranges = (out.new_empty(shape, dtype=torch.int32) for shape in ((tasks, listed), (longest, len(sources), 2)))
    for rows in even_runs(0, num_rows, longest):
        count = rows.stop - rows.start
        partials = Partials(aligned(sums), strided(sums[:, :, padded:]), ranges, rows.start, len(sources))
        schedules, used_slots, _ = schedule(count)
        for source, plan, each in zip(sources, plans, schedules, strict=True):
            keys = (view_cache(source.cache, vectorized=plan.vectorized), *_view_picks(source, num_rows, unused))
            shared = (*keys, call.scale * LOG2_E.value, results, partials, each)
            device.run(plan.launch(count_programs(each.deal) * plan.head_blocks, lists, shared))
        if used_slots:
            join_splits(device, results, partials, count, value_dim)
    if out is not call.out:
        call.out.copy_(out)


def tiling_for(call: SparseAttentionCall, cache: PagedCache, tile: AttentionTile) -> Tiling:
    front = min(cache.layout.values.count, MAX_FRONT)
    padded = max(triton.next_power_of_2(front), _MIN_FRONT)
    shape = (front, padded, call.dim - front, call.value_dim)
    return Tiling(
        DTYPES[call.q.dtype],
        tile.heads,
        tile.keys,
        tile.stages,
        tile.keys_first,
        tile.prefetch,
        tile.pinned,
        tile.ahead,
        tile.late_sum,
        *shape,
    )


def split_query(call: SparseAttentionCall, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """The query's front and tail, both aligned. Without a tail, the front stands in for it."""
    if call.q_rope is not None and call.q.shape[2] == tiling.front:
        return realigned(call.q), realigned(call.q_rope)
    q = realigned(_whole_query(call))
    return q[:, :, : tiling.front], q[:, :, tiling.front :] if tiling.tail else q


def choose_tile(tiles: AttentionTiles, heads: int) -> AttentionTile:
    return tiles.few_heads if heads <= tiles.many_heads.heads // 2 else tiles.many_heads


def _plan(call: SparseAttentionCall, source: KeySource, device: Device) -> Plan:
    cache, chip, heads, dim = source.cache, device.chip, call.q.shape[1], call.dim
    if tiling_objections(call.q.dtype, cache.layout, cache._alignment, dim, call.value_dim):
        query = (strided(_whole_query(call)), dim, call.value_dim)
        head_blocks = triton.cdiv(heads, GENERAL_HEADS.value)
        value_blocks = triton.cdiv(call.value_dim, chip.general.value_columns)

        def launch_general(tasks: int, lists: Tensor, shared: tuple[Any, ...]) -> Launch:
            constants = (format_of(cache, chip), ELEMENT_OF_DTYPE[call.q.dtype], *chip.general, chip.fp32_precision)
            return Launch(general_kernel, (tasks, value_blocks), (*query, *shared), constants)

        return Plan(head_blocks, 2 * device.multiprocessors // (head_blocks * value_blocks), False, launch_general)

    queries = f"{heads} heads of {dim} to {call.value_dim} in {ELEMENT_OF_DTYPE[call.q.dtype].name}"
    tile = device.tile(f"attention, {queries}, {cache.format}", choose_tile(chip.attention, heads))
    tiling, head_blocks = tiling_for(call, cache, tile), triton.cdiv(heads, tile.heads)
    parts, constants = tuple(map(aligned, split_query(call, tiling))), (format_of(cache, chip, words=True), tiling)

    def launch_tiled(tasks: int, lists: Tensor, shared: tuple[Any, ...]) -> Launch:
        arguments = (*parts, strided(lists), *shared)
        return Launch(tiled_kernel, (tasks,), arguments, constants, tile.warps, tile.stages)

    return Plan(head_blocks, tile.programs * device.multiprocessors // head_blocks, True, launch_tiled)


def _most_keys(source: KeySource) -> int:
    if source.indices is not None:
        return source.indices.shape[1]
    return 0 if source.batch is None else source.batch.length_limit(source.cache)


def _whole_query(call: SparseAttentionCall) -> Tensor:
    return call.q if call.q_rope is None else torch.cat((call.q, call.q_rope), 2)


def _deal_rows(call: SparseAttentionCall, source: KeySource, plan: Plan, count: int) -> Deal:
    """The splits of a run of rows: as many as fill the GPU once. Fewer rows never take more programs or slots."""
    most = _most_keys(source) // MIN_SPLIT.value
    if call.batch_invariant or min(most, plan.resident) < 2:
        return even_deal(count, 1)  # a row that is not split sums its keys in an order that no other row affects
    num_rows, has_sizes = call.q.shape[0], source.batch is not None or source.counts is not None
    if source.indices is None or (has_sizes and 1 < num_rows <= _BALANCED_WAVES * plan.resident):
        return balanced_deal(count, min(plan.resident, count * most))
    return even_deal(count, max(min(plan.resident // num_rows, most, MAX_SHORT_SPLITS.value), 1))


def _view_results(call: SparseAttentionCall, out: Any, unused: Tensor) -> Results:
    optional = (call.out_lse, call.out_max, call.sink)
    lse, row_max, sink = (unused if tensor is None else tensor for tensor in optional)
    flags = (int(tensor is not None) for tensor in optional)
    return Results._make((out, strided(lse), strided(row_max), sink, *flags, call.q.shape[1]))


def _view_picks(source: KeySource, num_rows: int, unused: Tensor) -> tuple[Any, Picks]:
    unread = unused.view(torch.int32)
    indices, counts = (unread if tensor is None else tensor for tensor in (source.indices, source.counts))
    flags = (int(source.indices is not None), int(source.counts is not None))
    return view_batch(source.batch, source.cache, num_rows), Picks(strided(indices), counts, indices.shape[1], *flags)
