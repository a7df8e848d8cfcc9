"""The cases. Each module here lists those of an op, or of a few related ones, in its `GROUPS`."""

import pkgutil
from functools import cache
from importlib import import_module

from sieveops._conformance.case import Case
from sieveops._conformance.promises import TINY_CALLS, Builder


@cache
def all_cases() -> tuple[Case, ...]:
    modules = [import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")]
    return tuple(case for module in modules for cases in module.GROUPS for case in cases)


def tiny_calls() -> dict[str, Builder]:
    """What builds a small call of each op."""
    all_cases()
    return TINY_CALLS
