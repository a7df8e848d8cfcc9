"""`store`, `gather` and `quantize_query`. The layout is an argument, so one kernel serves every format."""

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.formats import find_format
from sieveops._data.layout import Field
from sieveops.backends.cuda.launch import address
from sieveops.backends.cuda.portable.kernel import CHUNK, TYPES, PortableOp, byte_stride, launch_threads, portable_spec
from sieveops.dispatch import Combination, GatherCall, QuantizeQueryCall, StoreCall

_CACHE_VIEW = "P2q2i" * 4 + "4i"
_STORE = portable_spec("store", _CACHE_VIEW + "3P3q5i")
_GATHER = portable_spec("gather", _CACHE_VIEW + "2P2q3i")
_QUANTIZE_QUERY = portable_spec("quantize_query", "4P4q6if")
_NO_FIELD = (0, 0, 0, 0, 0)


def _field_view(view: Tensor | None, field: Field | None) -> tuple[int, ...]:
    if view is None or field is None:
        return _NO_FIELD
    (page_stride, token_stride, _), size = view.stride(), view.itemsize
    return view.data_ptr(), page_stride * size, token_stride * size, TYPES[field.dtype], field.count


def _cache_view(cache: PagedCache) -> tuple[int, ...]:
    """The `CacheView` of cache_view.cuh."""
    layout, fields = cache.layout, cache.fields
    return (
        *_field_view(fields.values, layout.values),
        *_field_view(fields.rope, layout.rope),
        *_field_view(fields.scales, layout.scales),
        *_field_view(fields.padding, layout.padding),
        cache.page_size,
        cache.num_slots,
        layout.group,
        0 if layout.scale_rule == "fixed" else layout.write_group,
    )


def _cache_objections(combination: Combination) -> list[str]:
    assert combination.cache is not None
    layout = find_format(combination.cache.format).layout(combination.cache.dim)
    fields = (layout.values, layout.rope, None if layout.scale_rule == "fixed" else layout.scales)
    needed = max(field.dtype.itemsize for field in fields if field)
    if combination.alignment == 0:
        return ["needs a token's elements to be adjacent"]
    return (
        [f"needs tokens aligned to {needed} bytes, got {combination.alignment}"]
        if combination.alignment < needed
        else []
    )


def _store(call: StoreCall) -> None:
    layout, values, rope = call.cache.layout, call.values, call.rope
    rows, width = values.shape
    step = layout.write_group if layout.scale_rule in ("pow2", "absmax") else CHUNK
    threads_per_row = -(-call.cache.dim // step) * step // CHUNK
    launch_threads(
        _STORE,
        values,
        rows * threads_per_row,
        *_cache_view(call.cache),
        *(call.slots.data_ptr(), values.data_ptr(), address(rope)),
        *(byte_stride(values, 0), 0 if rope is None else byte_stride(rope, 0), rows),
        *(width, 0 if rope is None else rope.shape[1]),
        *(TYPES[values.dtype], call.slots.dtype == torch.int64, threads_per_row),
    )


def _gather(call: GatherCall) -> None:
    out = call.out
    rows, dim = out.shape
    threads_per_row = -(-dim // CHUNK)
    launch_threads(
        _GATHER,
        out,
        rows * threads_per_row,
        *_cache_view(call.cache),
        *(call.slots.data_ptr(), out.data_ptr(), byte_stride(out, 0), rows),
        *(TYPES[out.dtype], call.slots.dtype == torch.int64, threads_per_row),
    )


def _quantize_query(call: QuantizeQueryCall) -> None:
    q, weights = call.q, call.weights
    rows, heads, dim = q.shape
    lanes_shift = min(((dim - 1) // CHUNK).bit_length(), 5)
    launch_threads(
        _QUANTIZE_QUERY,
        q,
        rows * heads << lanes_shift,
        *(q.data_ptr(), weights.data_ptr(), call.out.data_ptr(), call.out_weights.data_ptr()),
        *(byte_stride(q, 0), byte_stride(q, 1), byte_stride(weights, 0), rows * heads, heads, dim),
        *(TYPES[q.dtype], TYPES[weights.dtype], TYPES[call.dtype], lanes_shift, call.scale),
    )


STORE = PortableOp(_store, (_STORE,), _cache_objections, features=("rope",))
GATHER = PortableOp(_gather, (_GATHER,), _cache_objections)
QUANTIZE_QUERY = PortableOp(_quantize_query, (_QUANTIZE_QUERY,))
