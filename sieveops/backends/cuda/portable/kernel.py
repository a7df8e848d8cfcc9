"""What the portable kernels share on the host."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import Struct, Values
from sieveops.dispatch import Combination

_TILE_COLUMNS = 128  # as in row_tiles.cuh
THREADS = 128  # on an H100, 256 is up to 3% slower in a large merge and 512 up to 12%


@dataclass(frozen=True)
class PortableOp:
    """An `OpModule` made of a launch function and its kernels."""

    run: Callable[[Any], None]
    specs: tuple[KernelSpec, ...]
    objections: Callable[[Combination], list[str]] = lambda _: []
    features: tuple[str, ...] = ()

    def variants(self) -> Iterable[KernelSpec]:
        return self.specs


def portable_spec(name: str, params: Struct, **defines: int | str) -> KernelSpec:
    return KernelSpec(f"portable/{name}.cu", name, params, tuple(defines.items()))


def launch_threads(spec: KernelSpec, near: Tensor, count: int, params: Values) -> None:
    """Launches at least `count` threads, in whole warps, on the device of `near`."""
    load(spec, near.get_device()).launch(grid_of(count), THREADS, 0, params)


def grid_of(threads: int) -> tuple[int, int, int]:
    return -(-threads // THREADS), 1, 1


def tile_threads(rows: int, width: int) -> int:
    """For a kernel whose warps each take a `RowTile`."""
    return rows * -(-width // _TILE_COLUMNS) * 32


def byte_stride(tensor: Tensor, axis: int) -> int:
    return tensor.stride(axis) * tensor.itemsize
