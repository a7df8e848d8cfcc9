"""Registers an op with `torch.library`, deriving its schema from the call record.

Every registered op writes into results that the Python wrapper allocates, and returns nothing: one form then serves
calls with and without `out=`. An exported program names only the arguments that existed when it was saved, so every
later one has a default.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from sieveops._dispatch.record import Record
from sieveops._ops.kinds import REQUIRED, Argument, kind_of

_LIBRARY = torch.library.Library("sieveops", "DEF")


class LibraryOp:
    def __init__(self, record: type[Record], run: Callable[[Any, str | None], None]) -> None:
        fields = dataclasses.fields(record)
        self._kinds = tuple((field.name, kind_of(field.type)) for field in fields)
        arguments = [
            argument
            for index, field in enumerate(fields)
            for argument in kind_of(field.type).arguments(field, _tensor_type(field, index))
        ]
        _LIBRARY.define(f"{record.op}(str? backend, {_schema(arguments)}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
        defaults = tuple(argument.default for argument in arguments)

        def implementation(backend: str | None, *flat: Any) -> None:
            values = iter((*flat, *defaults[len(flat) :]))  # the dispatcher leaves out trailing defaults
            run(record(*[kind.unflatten(name, values) for name, kind in self._kinds]), backend)

        _LIBRARY.impl(record.op, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"sieveops::{record.op}", lambda *_: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.sieveops, record.op).default

    def __call__(self, call: Record, backend: str | None) -> None:
        flat: list[Any] = []
        for name, kind in self._kinds:
            flat += kind.flatten(getattr(call, name))
        self._op(backend, *flat)


def _tensor_type(field: dataclasses.Field[Any], index: int) -> str:
    return f"Tensor(a{index}!)" if field.metadata.get("written") else "Tensor"


def _schema(arguments: list[Argument]) -> str:
    """A schema allows defaults only after its last required argument."""
    required = max(index for index, argument in enumerate(arguments) if argument.default is REQUIRED)
    return ", ".join(
        f"{argument.type} {argument.name}" + (f"={argument.default!r}" if index > required else "")
        for index, argument in enumerate(arguments)
    )
