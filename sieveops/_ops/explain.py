"""`explain`: says who would run a call."""

import inspect
from collections.abc import Callable
from typing import Any

from sieveops._dispatch.hardware import probe
from sieveops._dispatch.selection import resolve
from sieveops._ops.op import BY_NAME, Op
from sieveops.dispatch import Explanation, Hardware


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which backend would run `op(*args, **kwargs)`, and why the others would not. It runs nothing.

    The result has `.backend` and `.candidates`, and prints as a table.
    """
    return explain_on(None, op, args, kwargs)


def explain_on(
    hardware: Hardware | None, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation:
    """`explain` as if the tensors were on that chip; with None, on their own."""
    contract, call = bind(op, args, kwargs)
    device = contract.check(call).device
    return resolve(contract.describe(call, hardware or probe(device)), kwargs.get("backend"), contract.parts)


def bind(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Op[Any], Any]:
    """An op function's contract, and the unchecked record that it would make of these arguments."""
    name = getattr(op, "__name__", "")
    if name not in BY_NAME or not op.__module__.startswith("sieveops._ops."):
        raise TypeError(f"op must be one of the op functions, such as sieveops.topk, got {op!r}")
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    del bound.arguments["backend"]
    return BY_NAME[name], BY_NAME[name].call_type(**bound.arguments)
