"""Holds any op's results against its oracle."""

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import (
    Rows,
    reachable,
)
from sieveops._conformance.oracles.rules import exact
from sieveops._ops.catalog import OPS


def verify(op: Callable[..., Any], result: Any, /, *args: Any, rows: Rows = None, **kwargs: Any) -> float:
    """Holds `result = op(*args, **kwargs)` against the oracle, in all rows or in `rows`.

    Returns what the op's comparer returns, or 0 for an exact op. For `store`, compare with `oracle.store` on a copy.
    """
    return verifier(op, *args, rows=rows, **kwargs)(result)


def verifier(op: Callable[..., Any], /, *args: Any, rows: Rows = None, **kwargs: Any) -> Callable[[Any], float]:
    """`verify` for several results of the same call. The oracle runs once, now."""
    name = op.__name__
    if written := OPS[name].record.written_inputs:
        raise ValueError(
            f"op must have a result, got {name}: run oracle.{name} on a copy of the {written[0]} and compare bytes"
        )
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    module = oracle_module(name)
    reference, rule = getattr(module, "reference", getattr(module, name)), getattr(module, "rule", _all_equal)
    accepted = inspect.signature(reference).parameters
    want = reference(**{key: value for key, value in {**bound.arguments, "rows": rows}.items() if key in accepted})

    def verify_result(result: Any) -> float:
        got = reachable(*result) if isinstance(result, tuple) else reachable(result)
        if rows is not None and "rows" in accepted:
            got = [each[torch.as_tensor(rows, dtype=torch.long).to(each.device)] for each in got]
        return rule(got, want, bound.arguments) or 0.0

    return verify_result


def oracle_module(op: str) -> ModuleType:
    return import_module(f"sieveops._conformance.oracles.{op}")


def _all_equal(got: Sequence[Tensor], want: Any, given: dict[str, Any]) -> None:
    for index, each in enumerate(got):
        exact(each, want[index] if isinstance(want, tuple) else want, f"result {index}" if index else "result")
