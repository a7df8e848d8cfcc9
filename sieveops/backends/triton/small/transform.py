"""`transform`. A program takes some heads of one row. It is bound by memory, or at decode sizes by the launch."""

import triton
import triton.language as tl

from sieveops.backends.triton.lib.language import store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, vectors_at
from sieveops.backends.triton.lib.transforms import (
    StepsView,
    apply_steps,
    heads_of_program,
    steps_of,
    tile_for,
    view_both,
    view_steps,
)
from sieveops.dispatch import TransformCall


def transform(call: TransformCall, device: Device) -> None:
    x, out = (each if each.dim() == 3 else each[:, None] for each in (call.x, call.out))
    rows, heads, width = x.shape
    tile = tile_for(width, has_heads=call.x.dim() == 3)
    may_skip = call.norm is None and not call.hadamard and x.stride() == out.stride()
    arguments = (*view_both(x, out), view_steps(x, call.norm, call.rotary), heads, int(may_skip))
    constants = (steps_of(width, call.norm, call.rotary, call.hadamard), tile.vectors, tile.columns)
    device.run(Launch(_transform_kernel, (rows * triton.cdiv(heads, tile.vectors),), arguments, constants, tile.warps))


@triton.jit
def _transform_kernel(
    x: Strided,
    out: Strided,
    steps: StepsView,
    num_heads: tl.tensor,
    may_skip: tl.tensor,
    STEPS: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, heads = heads_of_program(num_heads, VECTORS)
    # In place, a rotation need touch no other channel.
    skips = (may_skip != 0) & (x.base.to(tl.int64) == out.base.to(tl.int64))
    first, stop = tl.where(skips, STEPS.offset, 0), tl.where(skips, STEPS.offset + STEPS.turned, STEPS.width)
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (heads < num_heads) & (columns >= first) & (columns < stop)
    y = widen(tl.load(vectors_at(x, row, heads) + columns, mask, other=0))
    y = apply_steps(y, row, steps, STEPS)
    tl.debug_barrier()  # another warp may hold a copy of an element that this one overwrites
    store_float(vectors_at(out, row, heads) + columns, y, mask)
