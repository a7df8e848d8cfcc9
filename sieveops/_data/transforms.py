"""`Norm` and `Rotary`: with the Hadamard transform, what an op may do to a row on its way."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import unit_stride
from sieveops._torch_internals import pytree


class Norm:
    """RMSNorm of a row's leading channels, or LayerNorm with `center=True`. It holds the tensors by reference.

    Args:
        weight: `[n]`, in any float type. The first n channels are normalised, or all of them with no weight.
        bias: `[n]`, added last.
        eps: added to the mean square, or to the biased variance.
        center: whether the mean is subtracted first.
    """

    __module__ = "sieveops"  # which pickles name
    _TENSORS, _SCALARS = ("weight", "bias"), ("eps", "center")

    def __init__(
        self, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-6, center: bool = False
    ) -> None:
        self.weight, self.bias = weight, bias
        self.eps, self.center = check.finite("eps", eps), check.flag("center", center)
        self._check("")

    def _check(self, owner: str) -> None:
        if self.eps < 0:
            raise ValueError(f"{owner}eps must be at least 0, got {self.eps}")
        if self.weight is not None and _shape_of(f"{owner}weight", self.weight, "n", check.FLOATS)[0] == 0:
            raise ValueError(f"{owner}weight must cover at least 1 channel, got shape [0]")
        if self.bias is not None:
            _shape_of(f"{owner}bias", self.bias, "n", check.FLOATS)
            if self.weight is not None and self.bias.shape != self.weight.shape:
                raise ValueError(
                    f"{owner}bias must have the weight's shape {list(self.weight.shape)}, got {list(self.bias.shape)}"
                )

    def _count(self, width: int) -> int:
        """How many channels it covers in a row of this width."""
        return width if self.weight is None else self.weight.shape[0]

    def __repr__(self) -> str:
        return _shown(self)


class Rotary:
    """A rotary embedding of r adjacent channels. It holds the tensors by reference.

    Each pair turns where it stands: `(a, b) -> (a cos - b sin, b cos + a sin)`.

    Args:
        table: `[max_positions, r]`, in any float type: each position's r/2 cosines, and then its r/2 sines.
        positions: `[T]`, one for each row. They are clamped to the table.
        offset: the first channel that turns. By default the last r do.
        interleaved: whether pair i is `(2i, 2i + 1)`, and not `(i, i + r/2)`.
        inverse: negates the sines, which turns the row back.
    """

    __module__ = "sieveops"  # which pickles name
    _TENSORS, _SCALARS = ("table", "positions"), ("offset", "interleaved", "inverse")

    def __init__(
        self,
        table: Tensor,
        positions: Tensor,
        *,
        offset: int | None = None,
        interleaved: bool = True,
        inverse: bool = False,
    ) -> None:
        self.table, self.positions = table, positions
        self.offset = None if offset is None else check.integer("offset", offset, 0)
        self.interleaved, self.inverse = check.flag("interleaved", interleaved), check.flag("inverse", inverse)
        self._check("")

    def _check(self, owner: str) -> None:
        length, turned = _shape_of(f"{owner}table", self.table, "Pr", check.FLOATS)
        if length == 0 or turned % 2:
            raise ValueError(
                f"{owner}table must hold at least one row of r/2 cosines and r/2 sines, got shape {[length, turned]}"
            )
        _shape_of(f"{owner}positions", self.positions, "T", check.INDICES)

    def _start(self, width: int) -> int:
        """The first channel that turns in a row of this width."""
        return width - self.table.shape[1] if self.offset is None else self.offset

    def __repr__(self) -> str:
        return _shown(self)


def check_norm(norm: Norm, width: int, device: torch.device) -> None:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a Norm, got {type(norm).__name__}: make one as Norm(weight, eps=...)")
    norm._check("norm.")
    count = norm._count(width)
    if count > width:
        raise ValueError(f"norm.weight must cover at most the row's {width} channels, got {count}")
    for name, tensor in (("norm.weight", norm.weight), ("norm.bias", norm.bias)):
        if tensor is not None:
            check.shaped(name, tensor, (count,), check.FLOATS, device)


def check_rotary(rotary: Rotary, num_rows: int, width: int, device: torch.device) -> Rotary | None:
    """Returns it, or None if it turns no channel."""
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary must be a Rotary, got {type(rotary).__name__}: make one as Rotary(table, positions)")
    rotary._check("rotary.")
    _, turned = check.tensor("rotary.table", rotary.table, "Pr", check.FLOATS, device)
    check.shaped("rotary.positions", rotary.positions, (num_rows,), check.INDICES, device)
    offset = 0 if rotary.offset is None else check.integer("rotary.offset", rotary.offset, 0)
    if offset + turned > width:
        where = f" from offset {offset}" if offset else ""
        raise ValueError(f"rotary turns {turned} channels{where}, but the row has only {width}")
    return rotary if turned else None


def check_hadamard(hadamard: bool, width: int) -> bool:
    hadamard = check.flag("hadamard", hadamard)
    if hadamard and width & (width - 1):
        raise ValueError(f"hadamard needs a row whose width is a power of two, got {width}")
    return hadamard


def with_unit_strides(step: Any) -> Any:
    """A `Norm`, a `Rotary` or None, in the form that backends are promised."""
    if step is None:
        return None
    leaves, context = _flatten(step)
    adjacent = list(map(unit_stride, leaves))
    is_same = all(new is old for new, old in zip(adjacent, leaves, strict=True))
    return step if is_same else _unflatten(type(step), adjacent, context)


def _shape_of(name: str, value: Tensor, axes: str, dtypes: tuple[torch.dtype, ...]) -> torch.Size:
    """A module may wrap its parameters while autograd is on, so a gradient is refused only by the op."""
    return check.tensor(name, value.detach() if getattr(value, "requires_grad", False) else value, axes, dtypes)


def _shown(step: Norm | Rotary) -> str:
    leaves, (names, *_) = _flatten(step)
    shapes = [f"{name}={list(leaf.shape)}" for name, leaf in zip(names, leaves, strict=True)]
    return f"{type(step).__name__}({', '.join(shapes + [f'{name}={getattr(step, name)}' for name in step._SCALARS])})"


def _flatten(step: Norm | Rotary) -> tuple[list[Tensor], list[Any]]:
    names = [name for name in step._TENSORS if getattr(step, name) is not None]
    return [getattr(step, name) for name in names], [names, *(getattr(step, name) for name in step._SCALARS)]


def _flatten_with_keys(step: Norm | Rotary) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    leaves, context = _flatten(step)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in zip(context[0], leaves, strict=True)], context


def _unflatten(cls: Any, leaves: Iterable[Any], context: Any) -> Any:
    """It checks nothing, since torch.export maps leaves to other things, such as their dynamic shapes."""
    step, (names, *scalars) = object.__new__(cls), context
    given = dict(zip((*names, *cls._SCALARS), (*leaves, *scalars), strict=True))
    for name in cls._TENSORS + cls._SCALARS:
        setattr(step, name, given.get(name))
    return step


torch.serialization.add_safe_globals([Norm, Rotary])
for _cls in (Norm, Rotary):
    pytree.register_pytree_node(
        _cls,
        _flatten,
        partial(_unflatten, _cls),
        serialized_type_name=f"sieveops.{_cls.__name__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
