"""The host's side of teams.cuh and steps.cuh: launches a kernel that normalises and rotates its input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sieveops._data.transforms import Norm, Rotary
from sieveops.backends.cuda.codec import CHUNK, CODE_OF_DTYPE, ELEMENT
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import address, load, multiprocessors
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, Fill, Struct
from sieveops.backends.cuda.portable.kernel import byte_stride, portable_spec
from sieveops.dispatch import Combination

_LARGEST_TEAM = 512  # as in teams.cuh
_WARP_CHANNELS = 32 * CHUNK
_THREADS = 128
_HEADS_AT_ONCE = 4  # they share a thread's addresses and angles, and their loads overlap
_RESIDENT_THREADS = 1024  # on an SM, at the registers that these kernels take

_VECTORS = Struct(
    "Vectors",
    front=POINTER,
    back=POINTER,
    row_stride=I64,
    head_stride=I64,
    back_stride=I64,
    num_rows=I64,
    heads=I32,
    front_width=I32,
    width=I32,
    type=ELEMENT,
    team_size=I32,
    teams_per_row=I32,
)
_NORM = Struct(
    "Norm",
    weight=POINTER,
    bias=POINTER,
    weight_type=ELEMENT,
    bias_type=ELEMENT,
    count=I32,
    center=I32,
    reciprocal_count=F32,
    eps=F32,
)
_ROTARY = Struct(
    "Rotary",
    table=POINTER,
    positions=POINTER,
    table_stride=I64,
    last_position=I64,
    type=ELEMENT,
    positions_are_int64=I32,
    offset=I32,
    count=I32,
    interleaved=I32,
    sine_sign=F32,
)
_STEPS = Struct("Steps", norm=_NORM, rotary=_ROTARY, hadamard_factor=F32)
_NO_NORM, _NO_ROTARY = _NORM.zeros, _ROTARY.zeros


class Kernels(NamedTuple):
    """One source's variants: for any input; for aligned bf16; and for that with many heads, if it has one."""

    general: KernelSpec
    aligned: KernelSpec
    many_heads: KernelSpec | None

    @classmethod
    def of(cls, name: str, *, has_heads: bool, **fields: Any) -> "Kernels":
        """`fields` follow `vectors` and `steps` in its `Params`."""
        params = Struct("Params", vectors=_VECTORS, steps=_STEPS, **fields)
        general, aligned, many_heads = (
            portable_spec(name, params, ALIGNED=is_aligned, AT_ONCE=at_once)
            for is_aligned, at_once in ((0, 1), (1, 1), (1, _HEADS_AT_ONCE))
        )
        return cls(general, aligned, many_heads if has_heads else None)

    @property
    def specs(self) -> tuple[KernelSpec, ...]:
        return tuple(filter(None, self))


class Steps(NamedTuple):
    norm: Norm | None
    rotary: Rotary | None
    hadamard: bool


def width_objections(combination: Combination) -> list[str]:
    widest = _LARGEST_TEAM * CHUNK
    return [f"transforms rows of at most {widest} channels, got {combination.dim}"] if combination.dim > widest else []


def heads_strides(x: Tensor) -> tuple[int, int]:
    """The bytes between the rows and between the heads of `[T, D]` or `[T, H, D]`, and 0 where there is but one."""
    has_heads = x.dim() == 3 and x.shape[1] > 1
    return byte_stride(x, 0) if len(x) > 1 else 0, byte_stride(x, 1) if has_heads else 0


def prepare_teams(
    kernels: Kernels,
    x: Tensor,
    steps: Steps,
    fixed: dict[str, Any],
    *,
    back: Tensor | None = None,
    covered: int = 0,
    out_strides: tuple[int, ...] = (),
) -> Callable[..., None]:
    """Works out the launch over `x`, followed by `back`, in teams that cover at least `covered` channels.

    `fixed` holds the fields of `Params` that follow from shapes. What comes back takes the addresses of `x` and `back`,
    the norm and the rotary, an output's address, and the remaining fields as keywords.
    """
    rows, heads, front_width = len(x), x.shape[1:-1].numel(), x.shape[-1]
    width, device = front_width + (0 if back is None else back.shape[1]), x.get_device()
    chunks = -(-max(width, covered) // CHUNK)
    team_size = 1 << (chunks - 1).bit_length() if chunks <= 32 else -(-chunks // 32) * 32
    threads = _THREADS if team_size <= 32 else team_size
    (row_stride, head_stride), back_stride = heads_strides(x), 0 if back is None else heads_strides(back)[0]

    def plan(spec: KernelSpec, at_once: int) -> tuple[KernelSpec, tuple[int, int, int], Fill]:
        teams_per_row = -(-heads // at_once)
        vectors = _VECTORS.partial(
            row_stride=row_stride,
            head_stride=head_stride,
            back_stride=back_stride,
            num_rows=rows,
            heads=heads,
            front_width=front_width,
            width=width,
            type=CODE_OF_DTYPE[x.dtype],
            team_size=team_size,
            teams_per_row=teams_per_row,
        )
        return spec, (-(-rows * teams_per_row * team_size // threads), 1, 1), vectors

    general = best = plan(kernels.general, 1)
    strides = (row_stride, head_stride, back_stride, *out_strides, 2 * front_width, 2 * width)
    if x.dtype == torch.bfloat16 and not any(each % 16 for each in strides) and _fits_chunks(steps, width):
        fills_the_gpu = rows * heads * team_size >= _HEADS_AT_ONCE * _RESIDENT_THREADS * multiprocessors(device)
        many_heads = kernels.many_heads if heads >= _HEADS_AT_ONCE and fills_the_gpu else None
        best = plan(many_heads, _HEADS_AT_ONCE) if many_heads else plan(kernels.aligned, 1)
    fill_norm, fill_rotary = _prepare_norm(steps.norm, width), _prepare_rotary(steps.rotary, width)
    fill_steps = _STEPS.partial(hadamard_factor=width**-0.5 if steps.hadamard else 0.0)
    fill = kernels.general.params.partial(**fixed)

    def launch(front: int, back: int, norm: Norm | None, rotary: Rotary | None, out: int, /, **fields: Any) -> None:
        addresses, norm_values, rotary_values = front | back | out, _NO_NORM, _NO_ROTARY
        if norm is not None:
            weight, bias = address(norm.weight), address(norm.bias)
            addresses, norm_values = addresses | weight | bias, fill_norm(weight=weight, bias=bias)
        if rotary is not None:
            table, positions = rotary.table.data_ptr(), rotary.positions.data_ptr()
            addresses, rotary_values = addresses | table, fill_rotary(table=table, positions=positions)
        spec, grid, vectors = general if addresses % 16 else best
        steps = fill_steps(norm=norm_values, rotary=rotary_values)
        params = fill(vectors=vectors(front=front, back=back), steps=steps, **fields)
        load(spec, device).launch(grid, threads, 0, params)

    return launch


def _fits_chunks(steps: Steps, width: int) -> bool:
    """Whether the steps are as steps.cuh needs them with ALIGNED."""
    norm, rotary, hadamard = steps
    if (norm is not None and norm._count(width) % CHUNK) or (hadamard and width > _WARP_CHANNELS):
        return False
    if rotary is None:
        return True
    start, count = rotary._start(width), rotary.table.shape[1]
    in_one_warp = rotary.interleaved or start % _WARP_CHANNELS + count <= _WARP_CHANNELS
    return in_one_warp and not (start % CHUNK or count % (2 * CHUNK) or byte_stride(rotary.table, 0) % 16)


def _prepare_norm(norm: Norm | None, width: int) -> Fill:
    if norm is None:
        return _NORM.fill
    count = norm._count(width)
    weight_type, bias_type = (0 if each is None else CODE_OF_DTYPE[each.dtype] for each in (norm.weight, norm.bias))
    return _NORM.partial(
        weight_type=weight_type,
        bias_type=bias_type,
        count=count,
        center=norm.center,
        reciprocal_count=1 / count,
        eps=norm.eps,
    )


def _prepare_rotary(rotary: Rotary | None, width: int) -> Fill:
    if rotary is None:
        return _ROTARY.fill
    return _ROTARY.partial(
        table_stride=byte_stride(rotary.table, 0),
        last_position=len(rotary.table) - 1,
        type=CODE_OF_DTYPE[rotary.table.dtype],
        positions_are_int64=rotary.positions.dtype == torch.int64,
        offset=rotary._start(width),
        count=rotary.table.shape[1],
        interleaved=rotary.interleaved,
        sine_sign=-1.0 if rotary.inverse else 1.0,
    )
