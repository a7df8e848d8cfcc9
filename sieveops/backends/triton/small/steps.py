"""The internal ops of `dcp` and `compat`: one program a row."""

import triton
import triton.language as tl

from sieveops._data.checks import INT32_MAX
from sieveops._data.sharding import local_length
from sieveops._ops.shard_candidates import ShardCandidatesCall
from sieveops._ops.shard_lengths import ShardLengthsCall
from sieveops._ops.shift_logits import ShiftLogitsCall
from sieveops.backends.triton.lib.batch_view import BatchView, find_requests, view_batch
from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, narrow, span
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided

_COLUMNS = tl.constexpr(1024)


def shard_lengths(call: ShardLengthsCall, device: Device) -> None:
    batch = view_batch(call.batch, None, call.num_rows)
    arguments = (batch, call.rank, call.world_size, call.interleave, call.out)
    device.run(Launch(_lengths_kernel, (call.num_rows,), arguments))


def shard_candidates(call: ShardCandidatesCall, device: Device) -> None:
    rows, k = call.positions.shape
    shard = (call.rank, call.world_size, call.interleave, local_length(call, INT32_MAX))
    picks = (strided(call.positions), strided(call.scores), k)
    outs = (strided(call.out[0]), strided(call.out[1]))
    device.run(Launch(_candidates_kernel, (rows,), (*picks, view_batch(call.batch, None, rows), *shard, *outs)))


def shift_logits(call: ShiftLogitsCall, device: Device) -> None:
    rows, width = call.logits.shape
    device.run(
        Launch(_shift_kernel, (rows,), (strided(call.logits), width, call.starts, call.lengths, int(call.clean)))
    )


@triton.jit
def _lengths_kernel(
    batch: BatchView, rank: tl.tensor, world_size: tl.tensor, interleave: tl.tensor, out: tl.tensor
) -> None:
    row, period = tl.program_id(0), world_size * interleave
    _, _, length = find_requests(batch, row)
    in_last_round = tl.minimum(tl.maximum(length % period - rank * interleave, 0), interleave)
    tl.store(out + row, length // period * interleave + in_last_round)


@triton.jit
def _candidates_kernel(
    positions: Strided,
    scores: Strided,
    k: tl.tensor,
    batch: BatchView,
    rank: tl.tensor,
    world_size: tl.tensor,
    interleave: tl.tensor,
    most_local: tl.tensor,
    out_positions: Strided,
    out_bits: Strided,
) -> None:
    row = tl.program_id(0)
    _, _, length = find_requests(batch, row)
    for block in span(0, ceil_div(k, _COLUMNS)):
        columns = block * _COLUMNS + tl.arange(0, _COLUMNS)
        local = tl.load(row_of(positions, row) + columns, columns < k, other=-1)
        position = (local // interleave * world_size + rank) * interleave + local % interleave
        position = tl.where((local >= 0) & (local < most_local), position, -1)
        tl.store(row_of(out_positions, row) + columns, position, columns < k)
        bits = tl.load(row_of(scores, row) + columns, columns < k).to(tl.int32, bitcast=True)
        tl.store(row_of(out_bits, row) + columns, tl.where(length <= k, 0, bits), columns < k)


@triton.jit
def _shift_kernel(logits: Strided, width: tl.tensor, starts: tl.tensor, lengths: tl.tensor, clean: tl.tensor) -> None:
    """It works from the row's right end, so that a pass overwrites only cells that have been read."""
    row = tl.program_id(0)
    cells = row_of(logits, row)
    start = tl.minimum(tl.maximum(tl.load(starts + row), 0), width)
    length = tl.where(start > 0, tl.minimum(tl.maximum(tl.load(lengths + row), 0), width - start), 0)
    for block in span(0, ceil_div(length, _COLUMNS)):
        columns = length - (block + 1) * _COLUMNS + tl.arange(0, _COLUMNS)
        moving = tl.load(cells + columns, columns >= 0)
        tl.debug_barrier()
        tl.store(cells + start + columns, moving, columns >= 0)
    tl.debug_barrier()
    vacated = tl.where(clean != 0, tl.minimum(start, length), 0)
    unseen = narrow(tl.full((_COLUMNS,), MINUS_INFINITY, tl.float32), logits.base.dtype.element_ty)
    for block in span(0, ceil_div(vacated, _COLUMNS)):
        columns = block * _COLUMNS + tl.arange(0, _COLUMNS)
        tl.store(cells + columns, unseen, columns < vacated)
