"""Compiles and launches kernels.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16. This one looks only at the
types of the arguments, so new sizes never compile, and the same path compiles for a chip that is not present.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sieveops._data.elements import E4M3
from sieveops._dispatch.hardware import probe
from sieveops.backends.triton.lib import internals
from sieveops.backends.triton.lib.chips import INTERPRETER, AnyTile, Chip, chip_for
from sieveops.backends.triton.lib.disk_cache import despite_cache
from sieveops.backends.triton.lib.internals import TensorDescriptor
from sieveops.backends.triton.lib.language import INTERPRETED
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT
from sieveops.backends.triton.lib.tensor_view import Aligned, Strided
from sieveops.backends.triton.lib.tuned_tiles import Tiles, load_tiles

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
        return id(self.kernel), _kinds(self.arguments), *self[3:]

    def compile(self, chip: str | None = None) -> Any:
        """For a chip such as "sm80", by default the current device."""
        types, hints = list(map(_type_name, self.arguments)), dict(_hints(self.arguments))
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return internals.compile_kernel(self.kernel, types, self.constants, hints, options, chip)


class Device:
    """Runs launches on the current GPU and stream, with one chip's tile sizes, or those that were tuned for it."""

    def __init__(self, chip: Chip, multiprocessors: int, tuned: Tiles | None = None) -> None:
        self.chip = chip
        self.multiprocessors = multiprocessors
        self.tuned = tuned or {}
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def tile(self, kernel: str, default: AnyTile) -> AnyTile:
        """`kernel` must name all that bears on whether a tile fits the chip."""
        return default._replace(**self.tuned[kernel]) if kernel in self.tuned else default

    def run(self, launch: Launch) -> None:
        self.loaded(launch)[(*launch.grid, 1, 1)](*launch.arguments, *launch.constants)

    def loaded(self, launch: Launch) -> Any:
        variant = launch.variant()
        compiled = self._compiled.get(variant)
        if compiled is None:
            compiled = self._compiled[variant] = self.compile(launch)
        return compiled

    def compile(self, launch: Launch) -> Any:
        return despite_cache(launch.compile, load=internals.load)


class _Interpreter(Device):
    def run(self, launch: Launch) -> None:
        import numpy

        with numpy.errstate(all="ignore"):
            launch.kernel[launch.grid](*launch.arguments, *launch.constants)


@cache
def device_for(device: torch.device) -> Device:
    if INTERPRETED:
        return _Interpreter(INTERPRETER, multiprocessors=4)
    card = torch.cuda.get_device_properties(device)
    return Device(chip_for(probe(device).name), card.multi_processor_count, load_tiles(card.name))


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
