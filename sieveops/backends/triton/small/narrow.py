"""Converts an int64 argument to int32 in one launch. A program takes a block of one row."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops._dispatch.prepared import Narrow
from sieveops.backends.triton.lib import replay
from sieveops.backends.triton.lib.language import ceil_div
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, vectors_at

_COLUMNS = tl.constexpr(1024)


@dataclass(slots=True)
class Narrowing:
    values: Tensor
    out: Tensor
    device: torch.device


def prepare_narrow(like: Tensor) -> Narrow:
    shape, place = like.shape, like.device
    run = replay.prepare(launch_narrow, Narrowing(like, like, place))

    def narrow(values: Tensor) -> Tensor:
        out = torch.empty(shape, dtype=torch.int32, device=place)
        run(Narrowing(values, out, place))
        return out

    return narrow


def launch_narrow(call: Narrowing, device: Device) -> None:
    parts, rows_each, width = (1, 1, *call.values.shape)[-3:]
    values = Strided(call.values, *(0, 0, *call.values.stride())[-3:])
    grid = (parts * rows_each * triton.cdiv(width, _COLUMNS.value),)
    device.run(Launch(_narrow_kernel, grid, (values, rows_each, width, call.out)))


@triton.jit
def _narrow_kernel(values: Strided, rows_each: tl.tensor, width: tl.tensor, out: tl.tensor) -> None:
    blocks = ceil_div(width, _COLUMNS)
    row, columns = tl.program_id(0) // blocks, tl.program_id(0) % blocks * _COLUMNS + tl.arange(0, _COLUMNS)
    pointers = vectors_at(values, row // rows_each, row % rows_each) + columns.to(tl.int64) * values.step
    saturated = tl.minimum(tl.maximum(tl.load(pointers, columns < width), -(2**31)), 2**31 - 1)
    tl.store(out + row.to(tl.int64) * width + columns, saturated.to(tl.int32), columns < width)
