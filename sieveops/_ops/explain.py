"""`explain`: says who would run a call."""

import inspect
from collections.abc import Callable
from typing import Any

from sieveops._dispatch.explanation import Explanation
from sieveops._dispatch.hardware import Hardware, probe
from sieveops._dispatch.selection import resolve
from sieveops._ops.op import DECLARED, Op
from sieveops._ops.sample import Sample, Shape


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
    return resolve(contract.combination(call, hardware or probe(device)), kwargs.get("backend"), contract.parts)


def explain_sample(op: str, hardware: Hardware, shape: Shape, backend: str | None = None) -> Explanation:
    """`explain_on` for the op's own sample call."""
    contract = DECLARED[op]
    arguments = contract.sample(Sample(shape, hardware.name, contract.serves_indexer))
    return explain_on(hardware, contract.function, (), {**arguments, "backend": backend})


def contract_of(op: Callable[..., Any]) -> Op[Any]:
    for contract in DECLARED.values():
        if contract.function is inspect.unwrap(op):
            return contract
    raise TypeError(f"op must be one of the op functions, such as sieveops.topk, got {op!r}")


def bind(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Op[Any], Any]:
    """An op function's contract, and the unchecked record that it would make of these arguments."""
    contract = contract_of(op)
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    del bound.arguments["backend"]
    return contract, contract.record(**bound.arguments)
