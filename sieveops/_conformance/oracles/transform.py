"""The oracle of `transform`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.rules import beside, rounding, within
from sieveops._data.transforms import Norm, Rotary

TRANSFORM_MARGIN = 4e-6  # of the magnitudes: room for fp32 arithmetic, but for no rounding between the steps


class Transformed(NamedTuple):
    out: Tensor
    magnitudes: Tensor  # what the steps give if every term is taken as positive

    @property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """Between these lies what a backend may round."""
        return self.out - TRANSFORM_MARGIN * self.magnitudes, self.out + TRANSFORM_MARGIN * self.magnitudes


def transform(x: Tensor, *, norm: Norm | None = None, rotary: Rotary | None = None, hadamard: bool = False) -> Tensor:
    """The result, unrounded."""
    return reference(x, norm=norm, rotary=rotary, hadamard=hadamard).out


def reference(
    x: Tensor, *, norm: Norm | None = None, rotary: Rotary | None = None, hadamard: bool = False
) -> Transformed:
    x, norm, rotary = reachable(x, norm, rotary)
    out = x.detach().to(torch.float64, copy=True)
    magnitudes = out.abs()
    if norm is not None:
        _normalize(out, magnitudes, norm)
    if rotary is not None:
        _rotate(out, magnitudes, rotary)
    if not hadamard:
        return Transformed(out, magnitudes)
    width, matrix = out.shape[-1], out.new_ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(out.new_tensor([[1, 1], [1, -1]]), matrix)
    return Transformed(out @ matrix / width**0.5, magnitudes.sum(-1, keepdim=True).expand_as(out) / width**0.5)


def _normalize(out: Tensor, magnitudes: Tensor, norm: Norm) -> None:
    count = out.shape[-1] if norm.weight is None else len(norm.weight)
    out, magnitudes = out[..., :count], magnitudes[..., :count]
    if norm.center:
        out -= out.mean(-1, keepdim=True)
        magnitudes += magnitudes.mean(-1, keepdim=True)
    factors = 1 / (out.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    if norm.weight is not None:
        factors = factors * norm.weight.detach().double()
    out *= factors
    magnitudes *= factors.abs()
    if norm.bias is not None:
        out += norm.bias.detach().double()
        magnitudes += norm.bias.detach().double().abs()


def _rotate(out: Tensor, magnitudes: Tensor, rotary: Rotary) -> None:
    half = rotary.table.shape[1] // 2
    angles = rotary.table.detach()[rotary.positions.long().clamp(0, len(rotary.table) - 1)].double()
    angles = angles[:, None] if out.dim() == 3 else angles
    cos, sin = angles[..., :half], angles[..., half:] * (-1 if rotary.inverse else 1)
    pairs = torch.arange(half, device=out.device)
    start = out.shape[-1] - 2 * half if rotary.offset is None else rotary.offset
    firsts = start + (2 * pairs if rotary.interleaved else pairs)
    seconds = firsts + (1 if rotary.interleaved else half)
    a, b = out[..., firsts], out[..., seconds]
    out[..., firsts], out[..., seconds] = a * cos - b * sin, b * cos + a * sin
    a, b, cos, sin = magnitudes[..., firsts], magnitudes[..., seconds], cos.abs(), sin.abs()
    magnitudes[..., firsts], magnitudes[..., seconds] = a * cos + b * sin, b * cos + a * sin


def rule(got: Sequence[Tensor], want: Transformed, given: dict[str, Any]) -> float:
    dtype, margin = given["x"].dtype, TRANSFORM_MARGIN * want.magnitudes
    bound = margin + rounding(want.out.abs() + margin, dtype)
    return within(beside(got[0], want.out, "out", dtype).double(), want.out, bound, "out")
