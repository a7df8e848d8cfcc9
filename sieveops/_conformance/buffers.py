"""Puts tensors inside guarded buffers, in the memory layouts that callers use, and checks the guards afterwards."""

import math

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops.conformance.compare import Mismatch

GUARD_BYTES = 512
STYLES = ("plain", "int64", "padded", "misaligned", "transposed", "stepped")
SAME_STRIDES = ("contiguous", "shifted")  # two more styles, which differ only in their addresses' alignment
NAN_BYTE = 0xFF  # NaN in every float type, e4m3 included
_POISON_BYTE = 0x7F  # for integer results, where bytes of 0xFF would pass for -1
_INDEX_DTYPES = (torch.int32, torch.int64)


def storage_bytes(tensor: Tensor) -> Tensor:
    """The whole allocation behind a tensor."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_like(raw: Tensor, tensor: Tensor) -> Tensor:
    """The view that `tensor` has of its allocation, taken of a copy of that allocation."""
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def copy_of(cache: PagedCache) -> PagedCache:
    """A cache with its own memory, and the same strides and surroundings."""
    planes = (view_like(storage_bytes(plane).clone(), plane) for plane in cache.planes)
    return PagedCache(cache.format, *planes, page_size=cache.page_size)


class Buffers:
    """The device memory of one call. Buffers are laid out on `home`, where the oracle works, and then moved."""

    def __init__(self, home: torch.device, device: torch.device, guard_bytes: int) -> None:
        self.home, self.device, self.guard_bytes = home, device, guard_bytes
        self._inputs: list[tuple[str, Tensor, Tensor]] = []
        self._outputs: list[tuple[str, Tensor, Tensor, int]] = []
        self.caches: dict[str, list[Tensor]] = {}

    def input(self, name: str, tensor: Tensor, style: str) -> Tensor:
        if style == "int64" and tensor.dtype == torch.int32:
            tensor = tensor.long()
        raw, view = self._lay_out(tensor.shape, tensor.dtype, style, NAN_BYTE)
        if tensor.dtype in _INDEX_DTYPES:
            raw.view(tensor.dtype).fill_(1)  # a stray read of -1 would go unnoticed
        _writable(view).copy_(_writable(tensor))
        moved = raw.to(self.device, copy=True)
        self._inputs.append((name, moved, raw))
        return view_like(moved, view)

    def cache(self, name: str, cache: PagedCache, *, is_written: bool) -> PagedCache:
        originals = [storage_bytes(plane) for plane in cache.planes]
        self.caches[name] = moved = [raw.to(self.device, copy=True) for raw in originals]
        if not is_written:
            self._inputs += [(name, *pair) for pair in zip(moved, originals, strict=True)]
        return PagedCache(cache.format, *map(view_like, moved, cache.planes), page_size=cache.page_size)

    def output(self, name: str, like: Tensor, style: str) -> Tensor:
        poison = NAN_BYTE if like.is_floating_point() else _POISON_BYTE
        raw, view = self._lay_out(like.shape, like.dtype, style, poison)
        moved = raw.to(self.device)
        self._outputs.append((name, moved, view, poison))
        return view_like(moved, view)

    def check(self) -> None:
        """No input has changed, and nothing beside an output has been written."""
        faults = [(f"{name} was written to", (moved.to(self.home) != raw).any()) for name, moved, raw in self._inputs]
        for name, moved, view, poison in self._outputs:
            changed = (moved.to(self.home) != poison).view(torch.uint8)
            _writable(view_like(changed, view)).zero_()
            faults.append((f"memory beside {name} was written to", changed.any().bool()))
        found = torch.stack([flag for _, flag in faults]).tolist()
        if any(found):
            raise Mismatch("; ".join(fault for (fault, _), flag in zip(faults, found, strict=True) if flag))

    def _lay_out(self, shape: torch.Size, dtype: torch.dtype, style: str, fill: int) -> tuple[Tensor, Tensor]:
        outer, guard = list(shape), self.guard_bytes // dtype.itemsize
        swaps = style == "transposed" and len(shape) > 1
        if swaps:
            outer[:2] = outer[1], outer[0]
        elif style == "padded" and outer:
            outer = [size + 1 for size in outer[:-1]] + [outer[-1] + 16]
        elif style == "misaligned" and outer:
            outer[-1] += 1
        elif style == "stepped" and outer:
            outer[-1] *= 2
        first, count = guard + (style in ("misaligned", "shifted")), math.prod(outer)
        raw = torch.full((max(first + count + guard, 1) * dtype.itemsize,), fill, dtype=torch.uint8, device=self.home)
        view = raw.view(dtype)[first : first + count].view(outer)
        if swaps:
            view = view.transpose(0, 1)
        elif style == "stepped" and outer:
            view = view[..., ::2]
        return raw, view[tuple(slice(size) for size in shape)]


def _writable(tensor: Tensor) -> Tensor:
    """Few PyTorch ops take fp8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
