"""Converts a call's int64 index tensors by its backend's own kernel. It runs in every call, so nothing goes stale."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._dispatch.prepared import Narrow, PrepareNarrow
from sieveops._dispatch.record import Record


def narrowings(call: Record, prepare: PrepareNarrow) -> Iterator[Callable[[Any], None]]:
    """For each such tensor, what replaces it in any call with this one's signature."""
    for field in call.__dataclass_fields__:
        value = getattr(call, field)
        if _is_int64(value):
            yield _of_field(field, prepare(value))
        elif isinstance(value, Batch):
            members = [(name, prepare(member)) for name, member in vars(value).items() if _is_int64(member)]
            if members:
                yield _of_batch(field, members)


def _is_int64(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64 and value.numel() > 0


def _of_field(field: str, narrow: Narrow) -> Callable[[Any], None]:
    return lambda call: setattr(call, field, narrow(getattr(call, field)))


def _of_batch(field: str, members: list[tuple[str, Narrow]]) -> Callable[[Any], None]:
    def replace(call: Any) -> None:
        batch = object.__new__(Batch)  # the caller's stays as it is, and copy.copy takes longer than a launch
        batch.__dict__ = state = vars(getattr(call, field)).copy()
        for name, narrow in members:
            state[name] = narrow(state[name])
        setattr(call, field, batch)

    return replace
