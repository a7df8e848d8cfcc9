"""How each type of a record's field travels through `torch.ops`, which takes only tensors and scalars."""

from collections.abc import Iterator
from dataclasses import MISSING, Field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.elements import E4M3
from sieveops._data.transforms import Norm, Rotary

REQUIRED: Any = MISSING

_SCALAR_TYPES: dict[Any, str] = {int: "SymInt", float: "float", bool: "bool", torch.dtype: "ScalarType"}
# opcheck cannot compare fp8 tensors, so these arguments, which are never uint8 otherwise, travel as bytes.
_MAY_BE_FP8 = ("q", "out")


class Argument(NamedTuple):
    """One argument of a schema."""

    type: str
    name: str
    default: Any = REQUIRED


class Kind:
    def arguments(self, field: Field[Any], tensor: str) -> list[Argument]:
        """The field's part of the schema, in which its tensors have the type `tensor`."""
        raise NotImplementedError

    def flatten(self, value: Any) -> list[Any]:
        return [value]

    def unflatten(self, name: str, values: Iterator[Any]) -> Any:
        return next(values)


class _Scalar(Kind):
    def arguments(self, field: Field[Any], tensor: str) -> list[Argument]:
        plain, is_optional = _without_none(field.type)
        can_be_default = is_optional if field.default is None else plain is not torch.dtype
        schema_type = _SCALAR_TYPES[plain] + "?" * is_optional
        return [Argument(schema_type, field.name, field.default if can_be_default else REQUIRED)]


class _Tensor(Kind):
    def arguments(self, field: Field[Any], tensor: str) -> list[Argument]:
        if field.type is Tensor:
            return [Argument(tensor, field.name)]
        return [Argument(f"{tensor}?", field.name, field.default)]

    def flatten(self, value: Any) -> list[Any]:
        return [_as_bytes(value)]

    def unflatten(self, name: str, values: Iterator[Any]) -> Any:
        value = next(values)
        return value.view(E4M3) if name in _MAY_BE_FP8 and value is not None and value.dtype == torch.uint8 else value


class _Cache(Kind):
    def arguments(self, field: Field[Any], tensor: str) -> list[Argument]:
        return _parts(self, field, planes=f"{tensor}[]", format="str", page_size="int")

    def flatten(self, value: PagedCache | None) -> list[Any]:
        if value is None:
            return [[], "", 0]
        return [[_as_bytes(plane) for plane in value.planes], value.format, value.page_size]

    def unflatten(self, name: str, values: Iterator[Any]) -> PagedCache | None:
        planes, format, page_size = (next(values) for _ in range(3))
        return PagedCache.wrap(format, *planes, page_size=page_size) if planes else None


class _Batch(Kind):
    def arguments(self, field: Field[Any], tensor: str) -> list[Argument]:
        tensors = dict.fromkeys(("lengths", "block_table", "cu_seqlens_q", "starts"), "Tensor?")
        return _parts(self, field, **tensors, max_length="SymInt?", causal_ratio="int?")

    def flatten(self, value: Batch | None) -> list[Any]:
        if value is None:
            return [None] * 6
        ratio = value.compress_ratio if value.is_causal else None
        return [value.lengths, value.block_table, value.cu_seqlens_q, value.starts, value.max_length, ratio]

    def unflatten(self, name: str, values: Iterator[Any]) -> Batch | None:
        lengths, table, bounds, starts, max_length, ratio = (next(values) for _ in range(6))
        if ratio is not None:
            return Batch.causal(lengths, table, cu_seqlens_q=bounds, compress_ratio=ratio, max_length=max_length)
        if lengths is None:
            return None
        return Batch(lengths, table, cu_seqlens_q=bounds, starts=starts, max_length=max_length)


class _Norm(Kind):
    def arguments(self, field: Field[Any], tensor: str) -> list[Argument]:
        return _parts(self, field, weight="Tensor?", bias="Tensor?", eps="float?", center="bool")

    def flatten(self, value: Norm | None) -> list[Any]:
        return [None, None, None, False] if value is None else [value.weight, value.bias, value.eps, value.center]

    def unflatten(self, name: str, values: Iterator[Any]) -> Norm | None:
        weight, bias, eps, center = (next(values) for _ in range(4))
        return None if eps is None else Norm(weight, bias, eps=eps, center=center)


class _Rotary(Kind):
    def arguments(self, field: Field[Any], tensor: str) -> list[Argument]:
        tensors = dict.fromkeys(("table", "positions"), "Tensor?")
        return _parts(self, field, **tensors, offset="SymInt?", interleaved="bool", inverse="bool")

    def flatten(self, value: Rotary | None) -> list[Any]:
        if value is None:
            return [None, None, None, True, False]
        return [value.table, value.positions, value.offset, value.interleaved, value.inverse]

    def unflatten(self, name: str, values: Iterator[Any]) -> Rotary | None:
        table, positions, offset, interleaved, inverse = (next(values) for _ in range(5))
        if table is None:
            return None
        return Rotary(table, positions, offset=offset, interleaved=interleaved, inverse=inverse)


SCALAR, TENSOR, CACHE, BATCH, NORM, ROTARY = _Scalar(), _Tensor(), _Cache(), _Batch(), _Norm(), _Rotary()
_KINDS: dict[Any, Kind] = {
    **dict.fromkeys(_SCALAR_TYPES, SCALAR),
    Tensor: TENSOR,
    PagedCache: CACHE,
    Batch: BATCH,
    Norm: NORM,
    Rotary: ROTARY,
}


def kind_of(annotation: Any) -> Kind:
    return _KINDS[_without_none(annotation)[0]]


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """The type, and whether None may stand for it."""
    options = getattr(annotation, "__args__", (annotation,))
    return options[0], type(None) in options


def _parts(kind: Kind, field: Field[Any], **types: str) -> list[Argument]:
    defaults = kind.flatten(None) if field.default is None else [REQUIRED] * len(types)
    pairs = zip(types.items(), defaults, strict=True)
    return [Argument(type_, f"{field.name}_{part}", default) for (part, type_), default in pairs]


def _as_bytes(value: Any) -> Any:
    return value.view(torch.uint8) if isinstance(value, Tensor) and value.dtype == E4M3 else value
