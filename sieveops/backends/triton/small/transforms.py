"""`transform`, and `quantize_query` with a step. A program takes some heads of one row, or some rows with no heads.

Both are bound by memory, or at decode sizes by the launch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sieveops._data.elements import MX_GROUP, QUERY_CODECS, Codecs
from sieveops.backends.triton.lib.codec import E2M1, FP32, UE8M0, decode, quantize, scale_for
from sieveops.backends.triton.lib.language import ceil_div, constant, store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch, Long
from sieveops.backends.triton.lib.tensor_view import Strided, aligned, is_aligned, row_of, strided, vectors_at
from sieveops.backends.triton.lib.transforms import StepsView, apply_steps, steps_of, tile_for, view_steps
from sieveops.dispatch import QuantizeQueryCall, TransformCall

_MXFP4, _MX_GROUP = constant(Codecs.MXFP4), tl.constexpr(MX_GROUP)


def transform(call: TransformCall, device: Device) -> None:
    x, out = (each if each.dim() == 3 else each[:, None] for each in (call.x, call.out))
    rows, heads, width = x.shape
    tile, by_head = tile_for(width), heads > 1
    grid = (rows * triton.cdiv(heads, tile.vectors) if by_head else triton.cdiv(rows, tile.vectors),)
    may_skip = call.norm is None and not call.hadamard and x.stride() == out.stride()
    arguments = (*_views(x, out), view_steps(x, call.norm, call.rotary), Long(rows), heads, int(may_skip))
    constants = (steps_of(width, call.norm, call.rotary, call.hadamard), tile.vectors, tile.columns, by_head)
    device.run(Launch(_transform_kernel, grid, arguments, constants, tile.warps))


def transform_and_quantize(call: QuantizeQueryCall, device: Device) -> None:
    rows, heads, width = call.q.shape
    tile, steps = tile_for(width), steps_of(width, None, call.rotary, call.hadamard)
    tensors = (*_views(call.q, call.out), strided(call.weights), strided(call.out_weights))
    arguments = (*tensors, view_steps(call.q, None, call.rotary), call.scale, heads)
    constants = (steps, tile.vectors, tile.columns, QUERY_CODECS[call.dtype], call.fp4)
    device.run(Launch(_quantize_kernel, (rows * triton.cdiv(heads, tile.vectors),), arguments, constants, tile.warps))


def _views(x: Tensor, out: Tensor) -> tuple[Any, Any]:
    view = aligned if is_aligned(x) and is_aligned(out) else strided
    return view(x), view(out)


@triton.jit
def _heads_of_program(num_heads: tl.tensor, VECTORS: tl.constexpr) -> tl.tuple:
    """Its row as `[1, 1]`, and its heads as `[VECTORS, 1]`."""
    head_blocks = ceil_div(num_heads, VECTORS)
    row = tl.zeros((1, 1), tl.int32) + tl.program_id(0) // head_blocks
    return row, tl.program_id(0) % head_blocks * VECTORS + tl.arange(0, VECTORS)[:, None]


@triton.jit
def _transform_kernel(
    x: Strided,
    out: Strided,
    steps: StepsView,
    num_rows: tl.tensor,
    num_heads: tl.tensor,
    may_skip: tl.tensor,
    STEPS: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_HEAD: tl.constexpr,
) -> None:
    if BY_HEAD:
        rows, heads = _heads_of_program(num_heads, VECTORS)
        live = heads < num_heads
    else:
        rows, heads = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None], tl.program_id(1)
        live = rows < num_rows
    # In place, a rotation need touch no other channel.
    skips = (may_skip != 0) & (x.base.to(tl.int64) == out.base.to(tl.int64))
    first, stop = tl.where(skips, STEPS.offset, 0), tl.where(skips, STEPS.offset + STEPS.turned, STEPS.width)
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = live & (columns >= first) & (columns < stop)
    y = widen(tl.load(vectors_at(x, rows, heads) + columns, mask, other=0))
    y = apply_steps(y, tl.minimum(rows, num_rows - 1), steps, STEPS)
    tl.debug_barrier()  # another warp may hold a copy of an element that this one overwrites
    store_float(vectors_at(out, rows, heads) + columns, y, mask)


@triton.jit
def _rounded_to_mxfp4(x: tl.tensor) -> tl.tensor:
    groups = x.reshape(x.shape[0], x.shape[1] // _MX_GROUP, _MX_GROUP)
    scales = scale_for(tl.max(tl.abs(groups), 2, keep_dims=True), _MXFP4, UE8M0)
    return (decode(quantize(groups, scales, _MXFP4), E2M1, False) * scales).reshape(x.shape)


@triton.jit
def _quantize_kernel(
    q: Strided,
    out: Strided,
    weights: Strided,
    out_weights: Strided,
    steps: StepsView,
    scale: tl.tensor,
    num_heads: tl.tensor,
    STEPS: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CODEC: tl.constexpr,
    FP4: tl.constexpr,
) -> None:
    row, heads = _heads_of_program(num_heads, VECTORS)
    live, columns = heads < num_heads, tl.arange(0, COLUMNS)[None, :]
    mask = live & (columns < STEPS.width)
    weight = widen(tl.load(row_of(weights, row) + heads, live))
    x = apply_steps(widen(tl.load(vectors_at(q, row, heads) + columns, mask, other=0)), row, steps, STEPS)
    if FP4:
        x = _rounded_to_mxfp4(x)
    scales = scale_for(tl.max(tl.abs(x), 1, keep_dims=True), CODEC, FP32)
    tl.store(vectors_at(out, row, heads) + columns, quantize(x, scales, CODEC), mask)
    tl.store(row_of(out_weights, row) + heads, (weight * scale) * scales, live)
