"""Brings small arguments into the form that backends are promised. Each copies only when it must."""

import torch
from torch import Tensor


def unit_stride(tensor: Tensor) -> Tensor:
    """The tensor with adjacent elements along its last axis."""
    if tensor.is_contiguous() or tensor.stride(-1) == 1:
        return tensor
    if tensor.itemsize == 1:  # as bytes, since Ascend A2 and A3 cannot copy fp8
        return tensor.view(torch.uint8).contiguous().view(tensor.dtype)
    return tensor.contiguous()


def as_int32(tensor: Tensor) -> Tensor:
    """Saturates, so that an out-of-range int64 cannot wrap into range."""
    if tensor.dtype != torch.int32:
        tensor = tensor.clamp(-(2**31), 2**31 - 1).to(torch.int32)
    return unit_stride(tensor)


def as_float32(tensor: Tensor) -> Tensor:
    return unit_stride(tensor if tensor.dtype == torch.float32 else tensor.float())
