"""A tensor inside a kernel: its address and strides."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops._data.elements import E4M3
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT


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


def as_words(indices: Tensor) -> Strided:
    """int32 or int64 indices `[n]` as rows of one or two words, so that both share a kernel. See `load_indices`."""
    return Strided(indices.as_strided(indices.shape, (1,)).view(torch.int32), indices.itemsize // 4, 0, 0)


def _without_fp8(tensor: Tensor) -> Tensor:
    """Some chips refuse even a pointer to e4m3."""
    return tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor


@triton.jit
def row_of(tensor: Strided, row: tl.tensor) -> tl.tensor:
    return tensor.base + row.to(tl.int64) * tensor.outer


@triton.jit
def vectors_at(tensor: Strided, outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    """The address of `tensor[outer, inner]`: a row's head, or a page's token."""
    return tensor.base + (outer.to(tl.int64) * tensor.outer + inner.to(tl.int64) * tensor.inner)


@triton.jit
def load_indices(words: Strided, rows: tl.tensor) -> tl.tensor:
    """Entries of `as_words(indices)`, as int64."""
    pointers = row_of(words, rows)
    low, last = tl.load(pointers).to(tl.int64), tl.load(pointers + (words.outer - 1)).to(tl.int64)
    return tl.where(words.outer == 2, (last << 32) | (low & 0xFFFFFFFF), low)
