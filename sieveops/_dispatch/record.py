"""How an op declares its record of checked arguments, from which its name, features and schema all follow.

A backend fills the results and returns nothing. It is promised that:

- results are allocated, or None where not asked for, and are not all empty;
- every tensor outside a cache has adjacent elements along its last axis; other strides and addresses are arbitrary;
- index tensors, those of a `Batch` too, are int32, except `store`'s and `gather`'s `slots`, and a `Rotary`'s;
- `weights` (except `quantize_query`'s), `sink`, `lses` and `merge_topk`'s `scores` are fp32;
- a rope of width 0 is None; a CUDA device is the current one; autograd is not recording.

Index values are unchecked, and K, N, a table's width or a cache's page count may be 0.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING, field
from typing import Any, ClassVar, TypeVar, dataclass_transform

import torch

DEFAULT_SCRATCH_BYTES = 64 << 20

RECORDS: dict[str, type["Record"]] = {}  # by the name of their op


class Record:
    """One call's arguments and results.

    A field with a plain default is a *feature* of the same name, which is in use when the field holds anything else.
    Dispatch declines a backend for a feature that it has not listed. A new field goes last and has a default, as
    exported programs and plugins know the earlier ones by position.

    Attributes:
        op: the op's name.
        is_internal: whether it is a step of `dcp` or `compat`, which an override moves only to a backend that has it.
        reads_elements: whether a backend must be able to decode the caches.
        features: each feature's name, and a test of whether a call uses it.
        written_inputs: the arguments that it changes in place.
    """

    __slots__ = ()

    op: ClassVar[str]
    is_internal: ClassVar[bool] = False
    reads_elements: ClassVar[bool] = True
    features: ClassVar[tuple[tuple[str, Callable[[Any], bool]], ...]]
    written_inputs: ClassVar[tuple[str, ...]]
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def device(self) -> torch.device:
        """That of the first field, which is a tensor or a cache unless the record says otherwise."""
        return getattr(self, self.__match_args__[0]).device  # type: ignore[attr-defined]

    def features_in_use(self) -> frozenset[str]:
        return frozenset(name for name, is_used in self.features if is_used(self))


def feature(name: str, *, default: Any = MISSING, when: Callable[[Any], bool] | None = None) -> Any:
    """A field whose feature has another name, or is in use `when` a test of the checked call says so."""
    return field(default=default, metadata={"feature": name, "when": when})


def setting(*, default: Any) -> Any:
    """A field with a default that is no feature: every backend obeys it, or it changes no result."""
    return field(default=default, metadata={"feature": None})


def result(*, default: None = None) -> Any:
    return field(default=default, metadata={"feature": None, "written": True})


def in_place() -> Any:
    """An argument that the op writes."""
    return field(metadata={"written": True})


AnyRecord = TypeVar("AnyRecord", bound=type[Record])


@dataclass_transform(field_specifiers=(feature, setting, in_place))
def record(op: str) -> Callable[[AnyRecord], AnyRecord]:
    """Makes a dataclass of a `Record`, and declares the op of this name."""

    def declare(plain: AnyRecord) -> AnyRecord:
        declared: Any = dataclasses.dataclass(slots=True)(plain)
        fields = dataclasses.fields(declared)
        names = (each.metadata.get("feature", None if each.default is MISSING else each.name) for each in fields)
        declared.op = op
        declared.features = tuple((name, _test_of(each)) for name, each in zip(names, fields, strict=True) if name)
        declared.written_inputs = tuple(
            each.name for each in fields if each.metadata.get("written") and each.default is MISSING
        )
        RECORDS[op] = declared
        return declared

    return declare


def _test_of(declared: dataclasses.Field[Any]) -> Callable[[Any], bool]:
    name, default = declared.name, declared.default
    if when := declared.metadata.get("when"):
        return when
    if default is None:
        return lambda call: getattr(call, name) is not None
    if isinstance(default, bool):
        return lambda call: bool(getattr(call, name)) != default
    return lambda call: getattr(call, name) != default
