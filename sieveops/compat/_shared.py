"""Checks and refusals that speak in the originals' terms."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor


def check_shape(name: str, tensor: Tensor, *axes: int | str) -> Sequence[int]:
    """Returns the shape. An axis given by its name may have any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    shape = tensor.shape
    if len(shape) != len(axes) or any(
        not isinstance(axis, str) and axis != size for axis, size in zip(axes, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, axes))}], got {list(shape)}")
    return shape


def not_covered(module: str, name: str, covered: Sequence[str]) -> AttributeError:
    return AttributeError(f"{module} has no {name!r}: it covers sparse attention only, with {', '.join(covered)}")


def refusing(name: str, what: str) -> Callable[..., NoReturn]:
    """Stands for a function that engines import beside the sparse calls."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"sieveops does not cover {what} ({name}): keep importing the original for it")

    return refuse
