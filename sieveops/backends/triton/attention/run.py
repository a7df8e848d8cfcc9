"""`sparse_attention`: chooses a kernel for each cache, splits the keys, and joins the splits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.chunks import runs_within
from sieveops._data.elements import ELEMENT_OF_DTYPE
from sieveops._data.key_source import KeySource
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES
from sieveops.backends.triton.attention.join import join_splits
from sieveops.backends.triton.attention.kernels import GENERAL_HEADS, LISTED, Tiling, general_kernel, tiled_kernel
from sieveops.backends.triton.attention.results import Partials, Picks, Results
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
_MAX_SPLITS = 64
_MIN_SPLIT = 64  # keys


class Plan(NamedTuple):
    """How one cache is attended to. `launch` takes the grid and the arguments that all kernels share."""

    programs_each: int  # for a row and a split
    resident: int  # how many programs the GPU holds at once
    vectorized: bool
    launch: Callable[[int, int, tuple[Any, ...]], Launch]


Planner = Callable[[SparseAttentionCall, KeySource, Device], Plan]


def sparse_attention(call: SparseAttentionCall, device: Device) -> None:
    run_attention(call, device, _plan)


def run_attention(call: SparseAttentionCall, device: Device, planner: Planner) -> None:
    num_rows, heads, value_dim = call.out.shape
    sources = call.sources
    plans = [planner(call, source, device) for source in sources]
    splits = [_count_splits(call, source, plan) for source, plan in zip(sources, plans, strict=True)]

    vectorized = any(plan.vectorized for plan in plans)
    out = call.out if not vectorized or is_aligned(call.out) else call.out.new_empty(call.out.shape)
    unused = out.new_empty((0, 0), dtype=torch.float32)
    optional = (call.out_lse, call.out_max, call.sink)
    lse, row_max, sink = (unused if tensor is None else tensor for tensor in optional)
    has_lse, has_max, has_sink = (int(tensor is not None) for tensor in optional)
    target = (aligned if vectorized else strided)(out)
    results = Results(target, strided(lse), strided(row_max), sink, has_lse, has_max, has_sink, heads)

    num_splits, padded = sum(splits), triton.cdiv(value_dim, 4) * 4
    pairs_each = heads if num_splits > 1 else 0
    listed = max(plan.programs_each * _listed(source) for source, plan in zip(sources, plans, strict=True))
    for rows in runs_within(num_rows, DEFAULT_SCRATCH_BYTES, 4 * num_splits * (pairs_each * (padded + 4) + listed)):
        count = rows.stop - rows.start
        scratch = unused.new_empty((count * pairs_each, num_splits, padded + 4))
        partials = Partials(aligned(scratch), strided(scratch[:, :, padded:]), rows.start, 0, num_splits)
        for source, plan, its_splits in zip(sources, plans, splits, strict=True):
            keys = (view_cache(source.cache, vectorized=plan.vectorized), *_view_picks(source, num_rows, unused))
            device.run(plan.launch(count, its_splits, (*keys, call.scale * LOG2_E.value, results, partials)))
            partials = partials._replace(first_split=partials.first_split + its_splits)
        if num_splits > 1:
            join_splits(device, results, partials, count * heads, value_dim)
        del scratch, partials  # before the next run's are allocated
    if out is not call.out:
        call.out.copy_(out)


def tiling_for(call: SparseAttentionCall, cache: PagedCache, tile: AttentionTile) -> Tiling:
    front = min(cache.layout.values.count, MAX_FRONT)
    padded = max(triton.next_power_of_2(front), _MIN_FRONT)
    shape = (front, padded, call.dim - front, call.value_dim)
    return Tiling(
        DTYPES[call.q.dtype], tile.heads, tile.keys, tile.stages, tile.keys_first, tile.prefetch, tile.pinned, *shape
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

        def launch_general(rows: int, splits: int, shared: tuple[Any, ...]) -> Launch:
            constants = (format_of(cache, chip), ELEMENT_OF_DTYPE[call.q.dtype], *chip.general, chip.fp32_precision)
            return Launch(general_kernel, (rows * head_blocks, splits, value_blocks), (*query, *shared), constants)

        return Plan(head_blocks * value_blocks, 2 * device.multiprocessors, False, launch_general)

    tile = choose_tile(chip.attention, heads)
    tiling, head_blocks = tiling_for(call, cache, tile), triton.cdiv(heads, tile.heads)
    parts, constants = tuple(map(aligned, split_query(call, tiling))), (format_of(cache, chip, words=True), tiling)

    def launch_tiled(rows: int, splits: int, shared: tuple[Any, ...]) -> Launch:
        grid = (rows * head_blocks, splits)
        arguments = (*parts, strided(new_lists(source, *grid)), *shared)
        return Launch(tiled_kernel, grid, arguments, constants, tile.warps, tile.stages)

    return Plan(head_blocks, tile.programs * device.multiprocessors, True, launch_tiled)


def new_lists(source: KeySource, *programs: int) -> Tensor:
    """Scratch in which each program lists the slots that it attends to."""
    return torch.empty((*programs, _listed(source)), dtype=torch.int32, device=source.cache.device)


def _listed(source: KeySource) -> int:
    return min(_most_keys(source), LISTED.value)


def _most_keys(source: KeySource) -> int:
    if source.indices is not None:
        return source.indices.shape[1]
    return 0 if source.batch is None else source.batch.length_limit(source.cache)


def _whole_query(call: SparseAttentionCall) -> Tensor:
    return call.q if call.q_rope is None else torch.cat((call.q, call.q_rope), 2)


def _count_splits(call: SparseAttentionCall, source: KeySource, plan: Plan) -> int:
    """As many as fill the GPU once. A row that is not split sums its keys in an order that no other row affects."""
    if call.batch_invariant:
        return 1
    return max(
        min(plan.resident // (call.q.shape[0] * plan.programs_each), _most_keys(source) // _MIN_SPLIT, _MAX_SPLITS), 1
    )


def _view_picks(source: KeySource, num_rows: int, unused: Tensor) -> tuple[Any, Picks]:
    unread = unused.view(torch.int32)
    indices, counts = (unread if tensor is None else tensor for tensor in (source.indices, source.counts))
    flags = (int(source.indices is not None), int(source.counts is not None))
    return view_batch(source.batch, source.cache, num_rows), Picks(strided(indices), counts, indices.shape[1], *flags)
