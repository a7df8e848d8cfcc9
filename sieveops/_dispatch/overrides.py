"""The user's overrides: the `backend=` argument, `use_backend` and the environment."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import NamedTuple

from sieveops._dispatch.record import RECORDS
from sieveops._dispatch.registry import backends, plain_name

AUTO = "auto"
_VARIABLE = "SIEVEOPS_BACKEND"

scoped: ContextVar[tuple[str, ...]] = ContextVar("sieveops_backend", default=())  # innermost first
_environment: dict[str, str] | None = None


class Strength(IntEnum):
    NONE = 0
    GLOBAL_VARIABLE = 1
    COMPOSITE_VARIABLE = 2
    OP_VARIABLE = 3
    SCOPE = 4
    ARGUMENT = 5


class Override(NamedTuple):
    """Groups of backend names to try in order; within a group the highest priority wins. `AUTO` stands for all."""

    groups: tuple[tuple[str, ...], ...]
    source: str
    strength: Strength
    depth: int = 0  # how many `use_backend` blocks were passed over

    def is_stronger_than(self, other: "Override") -> bool:
        return (self.strength, -self.depth) > (other.strength, -other.depth)


NO_OVERRIDE = Override(((AUTO,),), "", Strength.NONE)


@contextmanager
def use_backend(backend: str | None) -> Iterator[None]:
    """Runs the block's ops on a backend, a family or a comma-separated list. It holds for this thread or task only.

    An op that the named backends do not implement at all is selected as it would be without the block.
    """
    named = backend is not None and parse(backend, "use_backend")
    token = scoped.set((backend, *scoped.get()) if backend and named else scoped.get())
    try:
        yield
    finally:
        scoped.reset(token)


def read_environment() -> None:
    global _environment
    found = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE)}
    known = [_VARIABLE, *(_variable_of(op) for op in sorted(RECORDS))]
    for name in found.keys() - set(known):
        warnings.warn(f"{name} names no op and is ignored; known: {', '.join(known)}", RuntimeWarning, stacklevel=3)
    _environment = found


def parse(value: str, source: str) -> tuple[tuple[str, ...], ...]:
    if not isinstance(value, str):
        raise TypeError(f"{source} must be a backend's name or a comma-separated list, got {type(value).__name__}")
    known = backends()
    aliases = {name: (plain_name(name), plain_name(backend.family or "")) for name, backend in known.items()}
    groups = []
    for word in filter(None, plain_name(value).split(",")):
        group = (word,) if word == AUTO else tuple(name for name in known if word in aliases[name])
        if not group:
            families = sorted({backend.family for backend in known.values() if backend.family})
            raise ValueError(
                f"{source} names the unknown backend {word!r}; known: {', '.join([*known, *families, AUTO])}"
            )
        groups.append(group)
    return tuple(groups)


def override_for(op: str, argument: str | None, composite: str | None = None) -> Override:
    """The strongest override that bears on an op, which may be running as a part of `composite`."""
    if _environment is None:
        read_environment()
    assert _environment is not None
    variables = [(_variable_of(op), Strength.OP_VARIABLE)] if op != composite else []
    if composite:
        variables.append((_variable_of(composite), Strength.COMPOSITE_VARIABLE))
    variables.append((_VARIABLE, Strength.GLOBAL_VARIABLE))
    offers = [
        ("backend=", "" if argument is None else argument, Strength.ARGUMENT, 0),
        *(("use_backend", value, Strength.SCOPE, depth) for depth, value in enumerate(scoped.get())),
        *((name, _environment.get(name, ""), strength, 0) for name, strength in variables),
    ]
    known = backends()
    for source, value, strength, depth in offers:
        groups = parse(value, source)
        broad = strength in (Strength.SCOPE, Strength.GLOBAL_VARIABLE) or RECORDS[op].is_internal
        if any(not broad or name == AUTO or known[name].implements(op) for group in groups for name in group):
            return Override(groups, f"{source.rstrip('=')}={value!r}", strength, depth)
    return NO_OVERRIDE


def _variable_of(op: str) -> str:
    return f"{_VARIABLE}_{op.upper()}"
