"""Sparse attention for tcgen05, as a persistent kernel.

Keys, and then value columns, are the rows of the two products, so both fill 128-row MMA tiles at any head count, and
the sums fit tensor memory beside the scores. A program loops over (row, block of heads, split) tasks. TMA brings the
query; keys are gathered by ordinary loads, because TMA's gather mode does not exist on Hopper, where this is checked.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sieveops._data.key_source import KeySource
from sieveops.backends.cuda.sm100.descriptors import describe
from sieveops.backends.triton.attention.kernels import TAIL, attend
from sieveops.backends.triton.attention.results import Partials, Results
from sieveops.backends.triton.attention.run import Plan, choose_tile, run_attention, split_query, tiling_for
from sieveops.backends.triton.attention.tasks import Picks, Schedule, take_task
from sieveops.backends.triton.lib.batch_view import BatchView
from sieveops.backends.triton.lib.cache_view import CacheView, format_of
from sieveops.backends.triton.lib.chips import AttentionTile, AttentionTiles
from sieveops.backends.triton.lib.language import span
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided
from sieveops.dispatch import SparseAttentionCall

# 128 keys in 16 bits leave shared memory for 32 heads. More heads take 64 keys a tile, to decode each key less often.
_FEW_HEADS = AttentionTile(heads=32, keys=128, warps=8, stages=1, programs=1, keys_first=True, prefetch=True)
_TILES = AttentionTiles(_FEW_HEADS, _FEW_HEADS._replace(heads=64, keys=64))


def sparse_attention(call: SparseAttentionCall, device: Device) -> None:
    run_attention(call, device, _plan)


def _plan(call: SparseAttentionCall, source: KeySource, device: Device) -> Plan:
    heads = call.q.shape[1]
    tile = choose_tile(_TILES, heads)
    tiling, head_blocks = tiling_for(call, source.cache, tile), triton.cdiv(heads, tile.heads)
    front, tail = split_query(call, tiling)
    query = (describe(front, tile.heads, tiling.padded), describe(tail, tile.heads, TAIL.value))
    constants = (format_of(source.cache, device.chip, words=True), tiling)

    def launch(tasks: int, lists: Tensor, shared: tuple[Any, ...]) -> Launch:
        grid, arguments = (min(tasks, device.multiprocessors),), (*query, strided(lists), tasks, *shared)
        return Launch(_persistent_kernel, grid, arguments, constants, tile.warps, tile.stages)

    return Plan(head_blocks, device.multiprocessors // head_blocks, True, launch)


@triton.jit
def _persistent_kernel(
    q_front: tl.tensor_descriptor,
    q_tail: tl.tensor_descriptor,
    lists: Strided,
    tasks: tl.tensor,
    cache: CacheView,
    batch: BatchView,
    picks: Picks,
    factor: tl.tensor,
    results: Results,
    partials: Partials,
    schedule: Schedule,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = TILING.heads
    PADDED: tl.constexpr = TILING.padded
    slots = row_of(lists, tl.program_id(0))
    for number in span(tl.program_id(0), tasks, tl.num_programs(0)):
        task = take_task(number, batch, picks, results, partials, schedule, HEADS)
        if task.row >= 0:
            front = q_front.load([task.row, task.first_head, 0]).reshape(HEADS, PADDED)
            tail = q_tail.load([task.row, task.first_head, 0]).reshape(HEADS, TAIL) if TILING.tail else front
            attend((front, tail), cache, batch, picks, factor, results, partials, task, slots, FORMAT, TILING)
