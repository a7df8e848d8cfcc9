"""TMA descriptors. They are built on the host and passed by value, so a captured graph holds its own."""

from torch import Tensor

from sieveops.backends.triton.lib.internals import TensorDescriptor
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT


def describe(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Boxes of `[1, rows, columns]` in an aligned 3-D tensor. What lies outside it reads as zeros."""
    any_stride = VECTOR_ALIGNMENT // tensor.itemsize  # torch leaves the stride of an axis of size 1 arbitrary
    strides = [tensor.stride(axis) if tensor.shape[axis] > 1 else any_stride for axis in (0, 1)]
    return TensorDescriptor(tensor, list(tensor.shape), [*strides, 1], [1, rows, columns])
