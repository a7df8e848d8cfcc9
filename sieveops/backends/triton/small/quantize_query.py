"""`quantize_query`. A program takes some heads of one row. It is bound by memory, or at decode sizes by the launch."""

import triton
import triton.language as tl

from sieveops._data.elements import MX_GROUP, QUERY_CODECS, Codecs
from sieveops.backends.triton.lib.codec import E2M1, FP32, UE8M0, decode, quantize, scale_for
from sieveops.backends.triton.lib.language import ceil_div, constant, span, widen
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT
from sieveops.backends.triton.lib.tensor_view import (
    Strided,
    aligned,
    is_aligned,
    row_of,
    strided,
    vectors_at,
)
from sieveops.backends.triton.lib.transforms import (
    StepsView,
    apply_steps,
    heads_of_program,
    steps_of,
    tile_for,
    view_both,
    view_steps,
)
from sieveops.dispatch import QuantizeQueryCall

_HEADS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)
_MXFP4, _MX_GROUP = constant(Codecs.MXFP4), tl.constexpr(MX_GROUP)


def quantize_query(call: QuantizeQueryCall, device: Device) -> None:
    (_transform_and_quantize if call.rotary or call.hadamard or call.fp4 else _quantize)(call, device)


def _quantize(call: QuantizeQueryCall, device: Device) -> None:
    rows, heads, dim = call.q.shape
    vectorized = dim % VECTOR_ALIGNMENT == 0 and is_aligned(call.q) and is_aligned(call.out)
    view, unit = (aligned, VECTOR_ALIGNMENT) if vectorized else (strided, 1)
    tensors = (view(call.q), strided(call.weights), view(call.out), strided(call.out_weights))
    grid = (rows * triton.cdiv(heads, _HEADS.value),)
    device.run(Launch(_quantize_kernel, grid, (*tensors, call.scale, heads, dim), (QUERY_CODECS[call.dtype], unit)))


def _transform_and_quantize(call: QuantizeQueryCall, device: Device) -> None:
    rows, heads, width = call.q.shape
    tile, steps = tile_for(width, has_heads=True), steps_of(width, None, call.rotary, call.hadamard)
    tensors = (*view_both(call.q, call.out), strided(call.weights), strided(call.out_weights))
    arguments = (*tensors, view_steps(call.q, None, call.rotary), call.scale, heads)
    constants = (steps, tile.vectors, tile.columns, QUERY_CODECS[call.dtype], call.fp4)
    grid = (rows * triton.cdiv(heads, tile.vectors),)
    device.run(Launch(_transforming_kernel, grid, arguments, constants, tile.warps))


@triton.jit
def _quantize_kernel(
    q: Strided,
    weights: Strided,
    out: Strided,
    out_weights: Strided,
    scale: tl.tensor,
    num_heads: tl.tensor,
    dim: tl.tensor,
    CODEC: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """The first block of columns, which is all that models have, stays in registers between the two passes."""
    head_blocks = ceil_div(num_heads, _HEADS)
    row, heads = tl.program_id(0) // head_blocks, tl.program_id(0) % head_blocks * _HEADS + tl.arange(0, _HEADS)
    live, columns = heads < num_heads, tl.arange(0, _COLUMNS)[None, :]
    dim = dim // UNIT * UNIT  # shows that the masks cut no vector
    sources, targets = vectors_at(q, row, heads)[:, None] + columns, vectors_at(out, row, heads)[:, None] + columns
    weight = widen(tl.load(row_of(weights, row) + heads, live))
    first = widen(tl.load(sources, live[:, None] & (columns < dim), other=0))
    magnitudes = tl.abs(first)
    for start in span(_COLUMNS, dim, _COLUMNS):
        x = widen(tl.load(sources + start, live[:, None] & (columns < dim - start), other=0))
        magnitudes = tl.maximum(magnitudes, tl.abs(x))
    scales = scale_for(tl.max(magnitudes, 1), CODEC, FP32)
    tl.store(targets, quantize(first, scales[:, None], CODEC), live[:, None] & (columns < dim))
    for start in span(_COLUMNS, dim, _COLUMNS):
        mask = live[:, None] & (columns < dim - start)
        tl.store(
            targets + start, quantize(widen(tl.load(sources + start, mask, other=0)), scales[:, None], CODEC), mask
        )
    tl.store(row_of(out_weights, row) + heads, (weight * scale) * scales, live)


@triton.jit
def _rounded_to_mxfp4(x: tl.tensor) -> tl.tensor:
    groups = x.reshape(x.shape[0], x.shape[1] // _MX_GROUP, _MX_GROUP)
    scales = scale_for(tl.max(tl.abs(groups), 2, keep_dims=True), _MXFP4, UE8M0)
    return (decode(quantize(groups, scales, _MXFP4), E2M1, False) * scales).reshape(x.shape)


@triton.jit
def _transforming_kernel(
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
    row, heads = heads_of_program(num_heads, VECTORS)
    live, columns = heads < num_heads, tl.arange(0, COLUMNS)[None, :]
    mask = live & (columns < STEPS.width)
    weight = widen(tl.load(row_of(weights, row) + heads, live))
    x = apply_steps(widen(tl.load(vectors_at(q, row, heads) + columns, mask, other=0)), row, steps, STEPS)
    if FP4:
        x = _rounded_to_mxfp4(x)
    scales = scale_for(tl.max(tl.abs(x), 1, keep_dims=True), CODEC, FP32)
    tl.store(vectors_at(out, row, heads) + columns, quantize(x, scales, CODEC), mask)
    tl.store(row_of(out_weights, row) + heads, (weight * scale) * scales, live)
