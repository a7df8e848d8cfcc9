"""Compiles and launches kernels.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16. This one looks only at the
types of the arguments, so new sizes never compile, and the same path compiles for a chip that is not present.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from sieveops._data.elements import E4M3
from sieveops._dispatch.hardware import probe
from sieveops.backends.triton.lib.chips import INTERPRETER, Chip, chip_for
from sieveops.backends.triton.lib.disk_cache import despite_cache
from sieveops.backends.triton.lib.language import INTERPRETED
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT

_TYPE_NAMES = {
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    E4M3: "fp8e4nv",
}


class Long(int):
    """An argument that is passed in 64 bits. A plain int gets 32."""


_SCALAR_NAMES = {int: "i32", Long: "i64", float: "fp32"}


class Strided(NamedTuple):
    """A tensor and its first three strides, in elements."""

    base: Any
    outer: Any
    inner: Any
    step: Any


class Aligned(NamedTuple):
    """A tensor whose rows are contiguous and start at multiples of 16 bytes, so that loads can be vectorised."""

    base: Any
    outer: Any
    inner: Any


def strided(tensor: Tensor) -> Strided:
    return Strided(_without_fp8(tensor), *(*tensor.stride(), 0, 0)[:3])


def aligned(tensor: Tensor) -> Aligned:
    """For a 3-D tensor that `is_aligned`."""
    (outer, inner, _), (outer_size, inner_size, _) = tensor.stride(), tensor.shape
    return Aligned(_without_fp8(tensor), outer if outer_size > 1 else 0, inner if inner_size > 1 else 0)


def is_aligned(tensor: Tensor) -> bool:
    _, outer, inner = aligned(tensor)
    return (tensor.data_ptr() | (outer | inner) * tensor.itemsize) % VECTOR_ALIGNMENT == 0


def realigned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that `is_aligned`. Its rows must be a multiple of 16 bytes long."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _without_fp8(tensor: Tensor) -> Tensor:
    """Some chips refuse even a pointer to e4m3."""
    return tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor


class Launch(NamedTuple):
    """A kernel's `constants` are its last parameters."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...] = ()
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most that a thread may take, on NVIDIA's chips

    def variant(self) -> tuple[Any, ...]:
        """Equal for launches that share a compiled kernel."""
        return self.kernel.fn, _kinds(self.arguments), self.constants, self.warps, self.stages, self.registers

    def compile(self, target: Any = None) -> Any:
        """For a `GPUTarget`, by default the current device's."""
        names, count = self.kernel.arg_names, len(self.arguments)
        types = [*map(_type_name, self.arguments), *["constexpr"] * len(self.constants)]
        constants = dict(zip(names[count:], self.constants, strict=True))
        source = ASTSource(self.kernel, dict(zip(names, types, strict=True)), constants, dict(_hints(self.arguments)))
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return triton.compile(source, target, {**options, "enable_fp_fusion": True})


class Device:
    """Runs launches on the current GPU and stream, with one chip's tile sizes."""

    def __init__(self, chip: Chip, multiprocessors: int) -> None:
        self.chip = chip
        self.multiprocessors = multiprocessors
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def run(self, launch: Launch) -> None:
        variant = launch.variant()
        compiled = self._compiled.get(variant)
        if compiled is None:
            compiled = self._compiled[variant] = self.compile(launch)
        compiled[(*launch.grid, 1, 1)](*launch.arguments, *launch.constants)

    def compile(self, launch: Launch) -> Any:
        # Asking for a grid makes Triton build the launcher, which it keeps in its cache too.
        return despite_cache(launch.compile, load=lambda compiled: compiled[1, 1, 1])


class _Interpreter(Device):
    def run(self, launch: Launch) -> None:
        import numpy

        with numpy.errstate(all="ignore"):
            launch.kernel[launch.grid](*launch.arguments, *launch.constants)


@cache
def device_for(device: torch.device) -> Device:
    if INTERPRETED:
        return _Interpreter(INTERPRETER, multiprocessors=4)
    return Device(chip_for(probe(device).name), torch.cuda.get_device_properties(device).multi_processor_count)


def _kinds(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([type(each) if type(each) in _SCALAR_NAMES else _kind(each) for each in arguments])


def _kind(argument: Any) -> Any:
    if isinstance(argument, (Strided, Aligned)):
        return type(argument), argument.base.dtype
    if isinstance(argument, tuple):
        return _kinds(argument)
    return argument.dtype if isinstance(argument, Tensor) else _type_name(argument)


def _type_name(argument: Any) -> Any:
    if isinstance(argument, (Strided, Aligned)):
        return type(argument)(_type_name(argument.base), *["i64"] * (len(argument) - 1))
    if isinstance(argument, tuple):
        return type(argument)(*map(_type_name, argument))
    if isinstance(argument, Tensor):
        return f"*{_TYPE_NAMES[argument.dtype]}"
    if isinstance(argument, TensorDescriptor):
        return f"tensordesc<{_TYPE_NAMES[argument.base.dtype]}{list(argument.block_shape)}>"
    return _SCALAR_NAMES[type(argument)]


def _hints(arguments: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], list[Any]]]:
    for index, argument in enumerate(arguments):
        if isinstance(argument, Aligned):
            elements = VECTOR_ALIGNMENT // argument.base.itemsize
            for field, divisor in enumerate((VECTOR_ALIGNMENT, elements, elements)):
                yield (*path, index, field), [["tt.divisibility", divisor]]
        elif isinstance(argument, tuple):
            yield from _hints(argument, (*path, index))
