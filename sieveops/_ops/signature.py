"""Reduces a call to all that its checks and its choice of backend depend on, so that a repeat can skip both."""

import dataclasses
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

from sieveops._ops.kinds import BATCH, CACHE, NORM, ROTARY, SCALAR, TENSOR, kind_of


def _tensor(x: str) -> str:
    return f"None if {x} is None else (type({x}), {x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}.requires_grad)"


def _holder(scalars: tuple[str, ...], tensors: tuple[str, ...]) -> Callable[[str], str]:
    def source(x: str) -> str:
        parts = [*(f"{x}.{name}" for name in scalars), *(_tensor(f"{x}.{name}") for name in tensors)]
        return f"None if {x} is None else ({', '.join(parts)})"

    return source


# For each kind of field, the Python expression of its part in a signature.
_SOURCES = {
    SCALAR: lambda x: f"{x}, type({x})",  # 1, 1.0 and True are equal, yet not equally valid
    TENSOR: _tensor,
    CACHE: lambda x: f"None if {x} is None else {x}._current_signature()",
    BATCH: _holder(("max_length", "is_causal", "compress_ratio"), ("lengths", "block_table", "cu_seqlens_q", "starts")),
    NORM: _holder(("eps", "center"), ("weight", "bias")),
    ROTARY: _holder(("offset", "interleaved", "inverse"), ("table", "positions")),
}


class Signature:
    """Reads every field of one type of call record, so a new argument cannot be overlooked.

    Attributes:
        of: gives a call's signature. It raises AttributeError or TypeError, now or when hashed, for an argument of an
            unusual type. It is generated, as a dataclass's methods are: loops would add microseconds to each call.
        values: gives the values of all the fields, whose `names` are in the same order.
    """

    def __init__(self, record: Any) -> None:
        fields = dataclasses.fields(record)
        self.names = [field.name for field in fields]
        self.values: Callable[[Any], tuple[Any, ...]] = attrgetter(*self.names)
        parts = ", ".join(_SOURCES[kind_of(field.type)](f"call.{field.name}") for field in fields)
        self.of: Callable[[Any], Hashable] = eval(f"lambda call: ({parts})")
