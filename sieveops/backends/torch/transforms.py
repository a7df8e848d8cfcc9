"""Norm, rotation and the Hadamard transform, for `transform` and for the ops that quantise."""

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._data.transforms import Norm, Rotary
from sieveops.backends.torch import limits
from sieveops.dispatch import TransformCall

_BYTES_PER_ELEMENT = 24  # of temporaries, at most


def transform(call: TransformCall) -> None:
    row_bytes = call.x.shape[1:].numel() * _BYTES_PER_ELEMENT
    for rows in runs(len(call.x), limits.fitting(row_bytes, call.x.device)):
        call.out[rows] = transformed(call.x[rows], rows, call.norm, call.rotary, call.hadamard)


def transformed(x: Tensor, rows: slice, norm: Norm | None, rotary: Rotary | None, hadamard: bool) -> Tensor:
    """`x`, which holds these `rows` of a call, in fp32 after the steps. With no step it may be `x` itself."""
    x = x.float()
    if norm is not None:
        x = _normalized(x, norm)
    if rotary is not None:
        x = _rotated(x, rotary, rotary.positions[rows])
    return _hadamard(x) if hadamard else x


def _normalized(x: Tensor, norm: Norm) -> Tensor:
    count = norm._count(x.shape[-1])
    y = x[..., :count]
    if norm.center:
        y = y - y.mean(-1, keepdim=True)
    y = y * (y * y).mean(-1, keepdim=True).add_(norm.eps).rsqrt_()
    if norm.weight is not None:
        y.mul_(norm.weight.float())
    if norm.bias is not None:
        y.add_(norm.bias.float())
    return _with_channels(x, 0, y)


def _rotated(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    length, turned = rotary.table.shape
    angles = rotary.table.index_select(0, positions.clamp(0, length - 1)).float()
    cos, sin = (angles if x.dim() == 2 else angles[:, None]).chunk(2, -1)
    if rotary.inverse:
        sin = -sin
    start, axis = rotary._start(x.shape[-1]), -1 if rotary.interleaved else -2
    a, b = x.narrow(-1, start, turned).unflatten(-1, (-1, 2) if rotary.interleaved else (2, -1)).unbind(axis)
    return _with_channels(x, start, torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(-2))


def _hadamard(x: Tensor) -> Tensor:
    """By butterflies, since a matrix product would follow the TF32 setting."""
    width = x.shape[-1]
    for _ in range(width.bit_length() - 1):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = torch.cat((even + odd, even - odd), -1)
    return x * width**-0.5


def _with_channels(x: Tensor, start: int, channels: Tensor) -> Tensor:
    pieces = (x[..., :start], channels, x[..., start + channels.shape[-1] :])
    return channels if channels.shape == x.shape else torch.cat([each for each in pieces if each.shape[-1]], -1)
