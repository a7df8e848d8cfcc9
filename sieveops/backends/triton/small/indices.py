"""`to_slots`, `window_indices` and `localize`: one program a row, bound by the launch."""

import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import (
    BatchView,
    Paging,
    context_of,
    locate,
    slots_of,
    view_batch,
    view_paging,
)
from sieveops.backends.triton.lib.language import ceil_div, span
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided
from sieveops.dispatch import LocalizeCall, ToSlotsCall, WindowIndicesCall

_COLUMNS = tl.constexpr(1024)


def to_slots(call: ToSlotsCall, device: Device) -> None:
    rows, width = call.positions.shape
    batch, paging = view_batch(call.batch, call.cache, rows), view_paging(call.cache)
    device.run(Launch(_to_slots_kernel, (rows,), (strided(call.positions), width, batch, paging, strided(call.out))))


def window_indices(call: WindowIndicesCall, device: Device) -> None:
    device.run(Launch(_window_kernel, (call.out.shape[0],), (call.lengths, call.window, strided(call.out))))


def localize(call: LocalizeCall, device: Device) -> None:
    rows, width = call.positions.shape
    shard = (call.rank, call.world_size, call.interleave)
    arguments = (strided(call.positions), width, *shard, strided(call.out), call.out_counts)
    device.run(Launch(_localize_kernel, (rows,), arguments))


@triton.jit
def _to_slots_kernel(positions: Strided, width: tl.tensor, batch: BatchView, paging: Paging, out: Strided) -> None:
    row = tl.program_id(0)
    context = context_of(batch, row)
    for block in span(0, ceil_div(width, _COLUMNS)):
        columns = block * _COLUMNS + tl.arange(0, _COLUMNS)
        tokens = locate(context, paging, tl.load(row_of(positions, row) + columns, columns < width, other=-1))
        slots = tl.where(tokens.valid, slots_of(paging, tokens), -1)
        tl.store(row_of(out, row) + columns, slots, columns < width)


@triton.jit
def _window_kernel(lengths: tl.tensor, window: tl.tensor, out: Strided) -> None:
    row = tl.program_id(0)
    length = tl.maximum(tl.load(lengths + row), 0)
    count = tl.minimum(length, window)
    for block in span(0, ceil_div(window, _COLUMNS)):
        columns = block * _COLUMNS + tl.arange(0, _COLUMNS)
        tl.store(row_of(out, row) + columns, tl.where(columns < count, length - count + columns, -1), columns < window)


@triton.jit
def _localize_kernel(
    positions: Strided,
    width: tl.tensor,
    rank: tl.tensor,
    world_size: tl.tensor,
    interleave: tl.tensor,
    out: Strided,
    counts: tl.tensor,
) -> None:
    row = tl.program_id(0)
    count = 0
    for block in span(0, ceil_div(width, _COLUMNS)):
        columns = block * _COLUMNS + tl.arange(0, _COLUMNS)
        position = tl.load(row_of(positions, row) + columns, columns < width, other=-1)
        run = position // interleave
        owned = (position >= 0) & (run % world_size == rank)
        local = run // world_size * interleave + position % interleave
        tl.store(row_of(out, row) + (count + tl.cumsum(owned.to(tl.int32), 0) - 1), local, owned)
        count += tl.sum(owned.to(tl.int32))
    for block in span(count // _COLUMNS, ceil_div(width, _COLUMNS)):
        columns = block * _COLUMNS + tl.arange(0, _COLUMNS)
        tl.store(row_of(out, row) + columns, -1, (columns >= count) & (columns < width))
    tl.store(counts + row, count)
