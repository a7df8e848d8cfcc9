"""Wraps an engine's cache once. Describing a cache takes longer than all of a call's other host work."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache

_MOST_CACHES = 1024


class _Memory(NamedTuple):
    """Engines pass a new view in each call, so a plane is known by where it lies."""

    device: torch.device
    address: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def borrow(self) -> Tensor:
        """A tensor that does not own the memory, so that the engine can still free it."""
        elements = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        size = elements * self.dtype.itemsize
        storage = torch._C._construct_storage_from_data_pointer(self.address, self.device, size)
        return torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, 0, self.shape, self.strides)


def wrap_pages(format: str, *planes: Tensor) -> PagedCache:
    """`PagedCache(format, *planes)` for reading, valid only while the caller holds the planes."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or not all(map(_is_plain, planes)):
        return PagedCache(format, *planes)
    return _over(
        format, *[_Memory(each.device, each.data_ptr(), each.dtype, each.shape, each.stride()) for each in planes]
    )


def _is_plain(plane: Tensor) -> bool:
    return type(plane) is Tensor and (plane.is_cuda or plane.is_cpu) and not plane.requires_grad and plane.numel() > 0


@lru_cache(_MOST_CACHES)
def _over(format: str, *planes: _Memory) -> PagedCache:
    with torch.inference_mode(False):
        return PagedCache(format, *(plane.borrow() for plane in planes))
