"""Checks that the originals' argument shapes need, so that errors speak in their terms."""

from collections.abc import Sequence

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
