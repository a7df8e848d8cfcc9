"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import numbers
from typing import NoReturn

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1


def tensor(
    name: str,
    value: Tensor,
    axes: str | None,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
) -> torch.Size:
    """Checks a tensor's type, dtype, device and rank, and returns its shape. `axes` has one letter an axis."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not torch.compiler.is_compiling() and value.layout != torch.strided:  # a traced backward may not ask
        raise TypeError(f"{name} must be a dense tensor, got the layout {value.layout}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {_either(dtypes)}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {value.device}")
    if value.requires_grad:
        refuse_gradient(name)
    shape = value.shape
    if axes is not None and len(shape) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(shape)}")
    return shape


def shaped(
    name: str, value: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor(name, value, None, dtypes, device) != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")


def output(value: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    shaped("out", value, shape, (dtype,), device)
    if not value.is_contiguous() and any(
        size > 1 and step == 0 for size, step in zip(shape, value.stride(), strict=True)
    ):
        raise ValueError(f"out must not overlap itself, got shape {list(shape)} with strides {value.stride()}")


def dtype(name: str, value: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> None:
    if value not in dtypes:
        raise TypeError(f"{name} must be {_either(dtypes)}, got {value!r}")


def integer(name: str, value: int, minimum: int, maximum: int = INT32_MAX) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")
        value = int(value)
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    # A bound on a symbolic size would become a guard that torch.export refuses.
    if not torch.compiler.is_compiling() and value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return value


def finite(name: str, value: float) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
        value = float(value)
    if not torch.compiler.is_compiling() and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def flag(name: str, value: bool) -> bool:
    if type(value) is not bool and (isinstance(value, Tensor) or value not in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def refuse_gradient(name: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires a gradient, but this op is inference-only: "
            "use sieveops.train, or detach it, or use torch.no_grad()"
        )


def wrong_width(name: str, widths: tuple[int, ...], format: str, got: int) -> NoReturn:
    raise ValueError(f"{name} must be {' or '.join(map(str, widths))} wide for this {format!r} cache, got {got}")


def _either(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(str(dtype) for dtype in dtypes)
