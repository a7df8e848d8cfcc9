"""Registers an op with `torch.library`, deriving its schema from the call record.

Every registered op writes into results that the Python wrapper allocates, and returns nothing: one form then serves
calls with and without `out=`. Exported programs store these schemas, so a new field goes last and has a default.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.formats import E4M3

_LIBRARY = torch.library.Library("sieveops", "DEF")
_SCALARS: dict[Any, str] = {int: "SymInt", float: "float", bool: "bool", torch.dtype: "ScalarType"}
# opcheck cannot compare fp8 tensors, so these arguments, which are never uint8 otherwise, travel as bytes.
_MAY_BE_FP8 = ("q", "out")


class LibraryOp:
    def __init__(self, name: str, call_type: Any, run: Callable[[Any, str | None], None]) -> None:
        fields = dataclasses.fields(call_type)
        self._fields = tuple((field.name, kind_of(field.type)) for field in fields)
        arguments = ", ".join(_schema(field, index) for index, field in enumerate(fields))
        _LIBRARY.define(f"{name}(str? backend, {arguments}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))

        def implementation(backend: str | None, *flat: Any) -> None:
            values = iter(flat)
            run(call_type(*(_unflatten(field, kind, values) for field, kind in self._fields)), backend)

        _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"sieveops::{name}", lambda *_: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.sieveops, name).default

    def __call__(self, call: Any, backend: str | None) -> None:
        flat: list[Any] = []
        for field, kind in self._fields:
            flat += _flatten(kind, getattr(call, field))
        self._op(backend, *flat)


def kind_of(annotation: Any) -> str:
    """What a field of a call record holds: a "scalar", "tensor", "cache" or "batch"."""
    if annotation in _SCALARS:
        return "scalar"
    options = getattr(annotation, "__args__", (annotation,))
    return "cache" if PagedCache in options else "batch" if Batch in options else "tensor"


def _schema(field: dataclasses.Field[Any], index: int) -> str:
    name, kind = field.name, kind_of(field.type)
    tensor = f"Tensor(a{index}!)" if field.metadata.get("written") else "Tensor"
    if kind == "cache":
        return f"{tensor}[] {name}_planes, str {name}_format, int {name}_page_size"
    if kind == "batch":
        tensors = ", ".join(f"Tensor? {name}_{part}" for part in ("lengths", "block_table", "cu_seqlens_q", "starts"))
        return f"{tensors}, SymInt? {name}_max_length, int? {name}_causal_ratio"
    if kind == "scalar":
        return f"{_SCALARS[field.type]} {name}"
    return f"{tensor}{'' if field.type is Tensor else '?'} {name}"


def _as_bytes(value: Any) -> Any:
    return value.view(torch.uint8) if isinstance(value, Tensor) and value.dtype == E4M3 else value


def _flatten(kind: str, value: Any) -> list[Any]:
    if kind == "cache":
        if value is None:
            return [[], "", 0]
        return [[_as_bytes(plane) for plane in value.planes], value.format, value.page_size]
    if kind == "batch":
        if value is None:
            return [None] * 6
        ratio = value.compress_ratio if value.is_causal else None
        return [value.lengths, value.block_table, value.cu_seqlens_q, value.starts, value.max_length, ratio]
    return [_as_bytes(value)]


def _cache_over(planes: list[Tensor], format: str, page_size: int) -> PagedCache:
    if planes[0].device.type not in ("cpu", "cuda") or type(planes[0]) is not Tensor or planes[0].numel() == 0:
        return PagedCache(format, *planes, page_size=page_size)
    places = [(plane.data_ptr(), plane.device, plane.dtype, plane.shape, plane.stride()) for plane in planes]
    return _cache_at(format, page_size, *places)


@lru_cache(maxsize=1024)
def _cache_at(format: str, page_size: int, *places: tuple[Any, ...]) -> PagedCache:
    """Inspecting planes takes as long as many launches, and a graph passes the same ones at every run.

    The result does not own its memory, so remembering it keeps none alive. It is used only for a call that brings
    live planes at these very places.
    """
    planes = []
    with torch.inference_mode(False):
        for address, device, dtype, shape, strides in places:
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            storage = torch._C._construct_storage_from_data_pointer(address, device, span * dtype.itemsize)
            planes.append(torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides))
    return PagedCache(format, *planes, page_size=page_size)


def _unflatten(name: str, kind: str, values: Iterator[Any]) -> Any:
    if kind == "cache":
        planes, format, page_size = (next(values) for _ in range(3))
        return _cache_over(planes, format, page_size) if planes else None
    if kind == "batch":
        lengths, table, bounds, starts, max_length, ratio = (next(values) for _ in range(6))
        if ratio is not None:
            return Batch.causal(lengths, table, cu_seqlens_q=bounds, compress_ratio=ratio, max_length=max_length)
        if lengths is None:
            return None
        return Batch(lengths, table, cu_seqlens_q=bounds, starts=starts, max_length=max_length)
    value = next(values)
    return value.view(E4M3) if name in _MAY_BE_FP8 and value.dtype == torch.uint8 else value
