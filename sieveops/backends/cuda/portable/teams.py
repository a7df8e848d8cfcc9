"""The host's side of teams.cuh and steps.cuh: launches a kernel that normalises and rotates its input.

Such a kernel is compiled for each geometry that it meets, which a model fixes. The rows and heads are no part of it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sieveops._data.transforms import Norm, Rotary
from sieveops.backends.cuda.codec import CHUNK, constant
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import address, load, multiprocessors
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, Struct
from sieveops.backends.cuda.portable.kernel import byte_stride, portable_spec
from sieveops.dispatch import Combination

_LARGEST_TEAM = 1024
_THREADS = 128
_MOST_HEADS = 65535  # a grid's height
_BLOCKS_AN_SM = 8  # with more than so many, a block takes several passes

_VECTORS = Struct(
    "Vectors",
    front=POINTER,
    back=POINTER,
    row_stride=I64,
    head_stride=I64,
    back_stride=I64,
    num_rows=I64,
    heads=I32,
    passes=I32,
)
_STEPS = Struct(
    "Steps",
    weight=POINTER,
    bias=POINTER,
    table=POINTER,
    positions=POINTER,
    table_stride=I64,
    last_position=I64,
    positions_are_int64=I32,
    eps=F32,
    sine_sign=F32,
    hadamard_factor=F32,
)


class Geometry(NamedTuple):
    """The kernel's macros. A step that covers 0 channels is left out.

    Attributes:
        front_width: how much of a vector comes from the first of two tensors.
        covered: how many channels a team covers, if more than the width.
        aligned: whether the input is whole chunks, and every tensor's rows begin on 16-byte boundaries.
    """

    width: int
    front_width: int
    covered: int = 0
    has_heads: bool = False
    aligned: bool = True
    type: torch.dtype = torch.bfloat16
    normed: int = 0
    center: bool = False
    weight_type: torch.dtype | None = None
    bias_type: torch.dtype | None = None
    offset: int = 0
    turned: int = 0
    interleaved: bool = True
    table_type: torch.dtype | None = None
    hadamard: bool = False

    @property
    def team(self) -> int:
        chunks = -(-max(self.width, self.covered) // CHUNK)
        return 1 << (chunks - 1).bit_length() if chunks <= 32 else -(-chunks // 32) * 32

    @property
    def threads(self) -> int:
        return _THREADS if self.team <= 32 else self.team

    @property
    def defines(self) -> dict[str, int | str]:
        given: dict[str, Any] = self._asdict() | {"team": self.team, "threads": self.threads}
        given |= {"has_weight": self.weight_type is not None, "has_bias": self.bias_type is not None}
        return {
            name.upper(): constant(value or torch.float32) if name.endswith("type") else int(value)
            for name, value in given.items()
        }


# For the compile gate: DeepSeek V3.2's index keys, and the ways that no model takes.
INDEX_STEPS = Geometry(128, 128, turned=64, interleaved=False, hadamard=True)
ODD_STEPS = Geometry(512, 100, 576, False, False, torch.float32, 99, True, torch.float16, None, 3, 22, hadamard=True)


class TeamKernel:
    """A source whose `Params` are `vectors` and `steps`, and then these `fields`."""

    def __init__(self, name: str, /, **fields: Any) -> None:
        self._name, self.params = name, Struct("Params", vectors=_VECTORS, steps=_STEPS, **fields)

    def spec(self, geometry: Geometry, **defines: int | str) -> KernelSpec:
        return portable_spec(self._name, self.params, **geometry.defines, **defines)


class Steps(NamedTuple):
    norm: Norm | None
    rotary: Rotary | None
    hadamard: bool


def team_objections(combination: Combination) -> list[str]:
    limits = (("channels", combination.dim, _LARGEST_TEAM * CHUNK), ("heads", combination.heads, _MOST_HEADS))
    return [f"transforms at most {most} {what}, got {count}" for what, count, most in limits if count > most]


def heads_strides(x: Tensor) -> tuple[int, int]:
    """The bytes between the rows and between the heads of `[T, D]` or `[T, H, D]`."""
    return byte_stride(x, 0), byte_stride(x, 1) if x.dim() == 3 else 0


def prepare_teams(
    kernel: TeamKernel,
    x: Tensor,
    steps: Steps,
    fixed: dict[str, Any],
    defines: dict[str, int | str],
    *,
    back: Tensor | None = None,
    covered: int = 0,
    out_strides: tuple[int, ...] = (),
) -> Callable[..., None]:
    """Works out the launch over `x`, followed by `back`.

    `fixed` holds the fields of `Params` that follow from shapes, and `defines` the source's own macros. What comes back
    takes the addresses of `x` and `back`, the norm and the rotary, an output's address, and the remaining fields.
    """
    geometry, device = _geometry_of(x, back, steps)._replace(covered=covered), x.get_device()
    rows, heads, threads = len(x), x.shape[1:-1].numel(), geometry.threads
    grid, passes = _grid_of(geometry, rows, heads, multiprocessors(device))
    (row_stride, head_stride), back_stride = heads_strides(x), 0 if back is None else byte_stride(back, 0)
    table_stride = 0 if steps.rotary is None else byte_stride(steps.rotary.table, 0)
    strides = (row_stride, head_stride, back_stride, table_stride, *out_strides)
    may_align = not (any(each % 16 for each in strides) or geometry.width % CHUNK or geometry.front_width % CHUNK)
    loaded = cache(lambda aligned: load(kernel.spec(geometry._replace(aligned=aligned), **defines), device))

    fill = kernel.params.partial(**fixed)
    fill_vectors = _VECTORS.partial(
        row_stride=row_stride,
        head_stride=head_stride,
        back_stride=back_stride,
        num_rows=rows,
        heads=heads,
        passes=passes,
    )
    fill_steps = _STEPS.partial(
        table_stride=table_stride,
        last_position=len(steps.rotary.table) - 1 if steps.rotary else 0,
        positions_are_int64=steps.rotary is not None and steps.rotary.positions.dtype == torch.int64,
        eps=steps.norm.eps if steps.norm else 0.0,
        sine_sign=-1.0 if steps.rotary and steps.rotary.inverse else 1.0,
        hadamard_factor=geometry.width**-0.5,
    )

    def launch(front: int, back: int, norm: Norm | None, rotary: Rotary | None, out: int, /, **fields: Any) -> None:
        weight, bias = (0, 0) if norm is None else (address(norm.weight), address(norm.bias))
        table, positions = (0, 0) if rotary is None else (rotary.table.data_ptr(), rotary.positions.data_ptr())
        steps = fill_steps(weight=weight, bias=bias, table=table, positions=positions)
        params = fill(vectors=fill_vectors(front=front, back=back), steps=steps, **fields)
        loaded(may_align and not (front | back | out | weight | bias | table) % 16).launch(grid, threads, 0, params)

    return launch


def _geometry_of(x: Tensor, back: Tensor | None, steps: Steps) -> Geometry:
    norm, rotary, hadamard = steps
    width = x.shape[-1] + (0 if back is None else back.shape[1])
    geometry = Geometry(width, x.shape[-1], has_heads=x.dim() == 3, type=x.dtype, hadamard=hadamard)
    if norm is not None:
        weight, bias = (None if each is None else each.dtype for each in (norm.weight, norm.bias))
        geometry = geometry._replace(normed=norm._count(width), center=norm.center, weight_type=weight, bias_type=bias)
    if rotary is not None:
        offset, turned, dtype = rotary._start(width), rotary.table.shape[1], rotary.table.dtype
        geometry = geometry._replace(offset=offset, turned=turned, interleaved=rotary.interleaved, table_type=dtype)
    return geometry


def _grid_of(geometry: Geometry, rows: int, heads: int, sms: int) -> tuple[tuple[int, int, int], int]:
    """The grid, and each block's passes. These share a thread's set-up and angles, but lengthen a decode step."""
    teams = geometry.threads // geometry.team
    if not geometry.has_heads:
        return (-(-rows // teams), 1, 1), 1
    row_passes = -(-heads // teams)
    passes = -(-row_passes // min(-(-_BLOCKS_AN_SM * sms // rows), row_passes))
    return (rows, -(-row_passes // passes), 1), passes
