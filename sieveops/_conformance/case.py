"""What a case is, and which cases a run takes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

from sieveops._conformance.trial import Call, Trial

Body = TypeVar("Body", bound=Callable[..., Call | None])


class Size(IntEnum):
    """Each size includes the ones before it. Small cases suit Triton's interpreter and compute-sanitizer."""

    SMALL = 0
    QUICK = 1
    FULL = 2


SMALL, QUICK, FULL = Size


@dataclass(frozen=True)
class Case:
    """`body` either makes its own checks, or only builds a call and returns it to be checked against the oracle.

    Attributes:
        gpus: how many GPUs it needs, for their streams, their memory counters or their speed.
        is_heavy: whether it takes gigabytes or many seconds. Such cases start first, a few at a time.
    """

    op: str
    name: str
    size: Size
    body: Callable[[Trial], Call | None]
    gpus: int = 0
    is_heavy: bool = False


class Cases(list[Case]):
    """One op's cases, or those of one `form` of it, which begins their names."""

    def __init__(self, op: str, form: str = "") -> None:
        self.op, self.form = op, form

    def add(
        self,
        name: str,
        size: Size,
        body: Callable[..., Call | None],
        gpus: int = 0,
        is_heavy: bool = False,
        **params: Any,
    ) -> None:
        path = "/".join(filter(None, (self.op, self.form, name)))
        self.append(Case(self.op, path, size, partial(body, **params), gpus, is_heavy))

    def define(self, name: str, size: Size, gpus: int = 0, is_heavy: bool = False) -> Callable[[Body], Body]:
        def register(body: Body) -> Body:
            self.add(name, size, body, gpus, is_heavy)
            return body

        return register


def choose(cases: Iterable[Case], size: Size, ops: Sequence[str] = (), patterns: Sequence[str] = ()) -> list[Case]:
    """A pattern is a case's whole name, which picks it at any size, or else a part of one, with wildcards."""
    cases = [case for case in cases if not ops or case.op in ops]
    parts = set(patterns) - {case.name for case in cases}

    def is_wanted(case: Case) -> bool:
        matches = not patterns or any(fnmatchcase(case.name, f"*{part}*") for part in parts)
        return case.name in patterns or (matches and case.size <= size)

    return list(filter(is_wanted, cases))


def label(value: Any) -> str:
    """A parameter as a part of a case's name."""
    return str(value).removeprefix("torch.")
