"""Norm, rotation and the Hadamard transform inside a kernel, on a tile `[vectors, columns]` of whole vectors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sieveops._data.transforms import Norm, Rotary
from sieveops.backends.triton.lib.language import ceil_div, widen
from sieveops.backends.triton.lib.launch import Long
from sieveops.backends.triton.lib.tensor_view import aligned, as_words, is_aligned, load_indices, row_of, strided

# This gives a head of 128 more threads than columns. With fewer, Triton lays the whole tile out like the table's row,
# with one vector spread over all warps, and the Hadamard transform takes ten times as long.
_TILE_ELEMENTS = 4096
_MOST_VECTORS = 32
_ELEMENTS_A_WARP = 512
_MOST_WARPS = 16


@dataclass(frozen=True)
class Steps:
    """What kernels are compiled for, as their `STEPS`. A step that covers 0 channels is left out."""

    width: int
    normed: int
    center: bool
    has_weight: bool
    has_bias: bool
    offset: int
    turned: int
    distance: int  # between a pair's channels
    pairs_by_xor: bool  # whether their numbers differ in just one bit
    hadamard_stages: int
    hadamard_factor: float


class StepsView(NamedTuple):
    """A tensor that is absent is stood in for by the input, and never read."""

    weight: Any
    bias: Any
    eps: Any
    table: Any
    positions: Any
    last_position: Any
    sine_sign: Any


class Tile(NamedTuple):
    vectors: int
    columns: int
    warps: int


def tile_for(width: int, has_heads: bool) -> Tile:
    """Heads share their row's program. Rows that have none get one each, which keeps a decode step short."""
    columns = max(triton.next_power_of_2(width), 2)
    vectors = min(max(_TILE_ELEMENTS // columns, 1), _MOST_VECTORS) if has_heads else 1
    return Tile(vectors, columns, min(max(vectors * columns // _ELEMENTS_A_WARP, 1), _MOST_WARPS))


def steps_of(width: int, norm: Norm | None, rotary: Rotary | None, hadamard: bool) -> Steps:
    offset, turned = (0, 0) if rotary is None else (rotary._start(width), rotary.table.shape[1])
    distance = 1 if rotary is None or rotary.interleaved else turned // 2
    return Steps(
        width=width,
        normed=0 if norm is None else norm._count(width),
        center=norm is not None and norm.center,
        has_weight=norm is not None and norm.weight is not None,
        has_bias=norm is not None and norm.bias is not None,
        offset=offset,
        turned=turned,
        distance=distance,
        pairs_by_xor=distance.bit_count() == 1 and offset % (2 * distance) == 0,
        hadamard_stages=width.bit_length() - 1 if hadamard else 0,
        hadamard_factor=width**-0.5,
    )


def view_steps(x: Tensor, norm: Norm | None, rotary: Rotary | None) -> StepsView:
    weight, bias, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, float(norm.eps))
    table, positions = (x, strided(x)) if rotary is None else (rotary.table, as_words(rotary.positions))
    sine_sign = -1.0 if rotary is not None and rotary.inverse else 1.0
    factors = (x if each is None else each for each in (weight, bias))
    return StepsView(*factors, eps, strided(table), positions, Long(len(table) - 1), sine_sign)  # type: ignore[call-arg]


def view_both(x: Tensor, out: Tensor) -> tuple[Any, Any]:
    view = aligned if is_aligned(x) and is_aligned(out) else strided
    return view(x), view(out)


@triton.jit
def heads_of_program(num_heads: tl.tensor, VECTORS: tl.constexpr) -> tl.tuple:
    """Its row as `[1, 1]`, and its heads as `[VECTORS, 1]`."""
    head_blocks = ceil_div(num_heads, VECTORS)
    row = tl.zeros((1, 1), tl.int32) + tl.program_id(0) // head_blocks
    return row, tl.program_id(0) % head_blocks * VECTORS + tl.arange(0, VECTORS)[:, None]


@triton.jit
def _swapped(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """`x[:, i ^ DISTANCE]`. As a sum it compiles to one shuffle or none, whatever the layout."""
    bits = x.to(tl.int32, bitcast=True).reshape(x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    return (tl.sum(bits, 2, keep_dims=True) - bits).reshape(x.shape).to(tl.float32, bitcast=True)


@triton.jit
def _normalize(x: tl.tensor, columns: tl.tensor, steps: StepsView, STEPS: tl.constexpr) -> tl.tensor:
    covered = columns < STEPS.normed
    y = tl.where(covered, x, 0.0)
    if STEPS.center:
        y = tl.where(covered, y - tl.sum(y, 1, keep_dims=True) * (1.0 / STEPS.normed), 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) * (1.0 / STEPS.normed) + steps.eps)
    if STEPS.has_weight:
        y *= widen(tl.load(steps.weight + columns, covered, other=0))
    if STEPS.has_bias:
        y += widen(tl.load(steps.bias + columns, covered, other=0))
    return tl.where(covered, y, x)


@triton.jit
def _rotate(x: tl.tensor, columns: tl.tensor, rows: tl.tensor, steps: StepsView, STEPS: tl.constexpr) -> tl.tensor:
    DISTANCE: tl.constexpr = STEPS.distance
    channels = columns - STEPS.offset
    turns, is_second = (channels >= 0) & (channels < STEPS.turned), channels // DISTANCE % 2 == 1
    positions = tl.minimum(tl.maximum(load_indices(steps.positions, rows), 0), steps.last_position)
    cosines = row_of(steps.table, positions) + (channels // (2 * DISTANCE) * DISTANCE + channels % DISTANCE)
    cos = widen(tl.load(cosines, turns, other=0))
    sin = widen(tl.load(cosines + STEPS.turned // 2, turns, other=0))
    if STEPS.pairs_by_xor:
        others = _swapped(x, DISTANCE)
    else:
        partners = tl.where(turns, tl.where(is_second, columns - DISTANCE, columns + DISTANCE), columns)
        others = tl.gather(x, tl.broadcast_to(partners, x.shape), 1)
    return tl.where(turns, tl.fma(others, sin * tl.where(is_second, steps.sine_sign, -steps.sine_sign), x * cos), x)


@triton.jit
def apply_steps(x: tl.tensor, rows: tl.tensor, steps: StepsView, STEPS: tl.constexpr) -> tl.tensor:
    """`x` is fp32, with zeros past the width, which stay. `rows` is `[vectors, 1]` or `[1, 1]`, and all exist."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if STEPS.normed:
        x = _normalize(x, columns, steps, STEPS)
    if STEPS.turned:
        x = _rotate(x, columns, rows, steps, STEPS)
    STAGES: tl.constexpr = STEPS.hadamard_stages
    if STAGES:
        for stage in tl.static_range(STAGES):
            x = _swapped(x, 1 << stage) + tl.where((columns >> stage) % 2 == 1, -x, x)
        x *= STEPS.hadamard_factor
    return x
