"""`store`, `gather` and `quantize_query`. The layout is an argument, so one kernel serves every format."""

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.formats import find_format
from sieveops._data.layout import Field
from sieveops.backends.cuda.codec import CHUNK, CODE_OF_DTYPE, CODE_OF_NAME, ELEMENT
from sieveops.backends.cuda.launch import address
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, Struct, Values
from sieveops.backends.cuda.portable.kernel import PortableOp, byte_stride, launch_threads, portable_spec
from sieveops.dispatch import Combination, GatherCall, QuantizeQueryCall, StoreCall

_FIELD_VIEW = Struct("FieldView", base=POINTER, page_stride=I64, token_stride=I64, type=ELEMENT, count=I32)
_CACHE_VIEW = Struct(
    "CacheView",
    values=_FIELD_VIEW,
    rope=_FIELD_VIEW,
    scales=_FIELD_VIEW,
    padding=_FIELD_VIEW,
    page_size=I32,
    num_slots=I32,
    group=I32,
    write_group=I32,
)
_STORE = portable_spec(
    "store",
    Struct(
        "Params",
        cache=_CACHE_VIEW,
        slots=POINTER,
        values=POINTER,
        rope=POINTER,
        values_stride=I64,
        rope_stride=I64,
        num_rows=I64,
        values_width=I32,
        rope_width=I32,
        type=ELEMENT,
        slots_are_int64=I32,
        threads_per_row=I32,
    ),
)
_GATHER = portable_spec(
    "gather",
    Struct(
        "Params",
        cache=_CACHE_VIEW,
        slots=POINTER,
        out=POINTER,
        out_stride=I64,
        num_rows=I64,
        type=ELEMENT,
        slots_are_int64=I32,
        threads_per_row=I32,
    ),
)
_QUANTIZE_QUERY = portable_spec(
    "quantize_query",
    Struct(
        "Params",
        q=POINTER,
        weights=POINTER,
        out=POINTER,
        out_weights=POINTER,
        row_stride=I64,
        head_stride=I64,
        weights_stride=I64,
        num_vectors=I64,
        heads=I32,
        dim=I32,
        type=ELEMENT,
        weights_type=ELEMENT,
        out_type=ELEMENT,
        lanes_shift=I32,
        scale=F32,
    ),
)
_NO_FIELD = _FIELD_VIEW.zeros


def _field_view(view: Tensor | None, field: Field | None) -> Values:
    if view is None or field is None:
        return _NO_FIELD
    (page_stride, token_stride, _), size = view.stride(), view.itemsize
    return _FIELD_VIEW.fill(
        base=view.data_ptr(),
        page_stride=page_stride * size,
        token_stride=token_stride * size,
        type=CODE_OF_NAME[field.element.name],
        count=field.count,
    )


def _cache_view(cache: PagedCache) -> Values:
    layout, fields = cache.layout, cache.fields
    return _CACHE_VIEW.fill(
        values=_field_view(fields.values, layout.values),
        rope=_field_view(fields.rope, layout.rope),
        scales=_field_view(fields.scales, layout.scales),
        padding=_field_view(fields.padding, layout.padding),
        page_size=cache.page_size,
        num_slots=cache.num_slots,
        group=layout.group,
        write_group=0 if layout.scale_rule == "fixed" else layout.write_group,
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
    params = _STORE.params.fill(
        cache=_cache_view(call.cache),
        slots=call.slots.data_ptr(),
        values=values.data_ptr(),
        rope=address(rope),
        values_stride=byte_stride(values, 0),
        rope_stride=0 if rope is None else byte_stride(rope, 0),
        num_rows=rows,
        values_width=width,
        rope_width=0 if rope is None else rope.shape[1],
        type=CODE_OF_DTYPE[values.dtype],
        slots_are_int64=call.slots.dtype == torch.int64,
        threads_per_row=threads_per_row,
    )
    launch_threads(_STORE, values, rows * threads_per_row, params)


def _gather(call: GatherCall) -> None:
    out = call.out
    rows, dim = out.shape
    threads_per_row = -(-dim // CHUNK)
    params = _GATHER.params.fill(
        cache=_cache_view(call.cache),
        slots=call.slots.data_ptr(),
        out=out.data_ptr(),
        out_stride=byte_stride(out, 0),
        num_rows=rows,
        type=CODE_OF_DTYPE[out.dtype],
        slots_are_int64=call.slots.dtype == torch.int64,
        threads_per_row=threads_per_row,
    )
    launch_threads(_GATHER, out, rows * threads_per_row, params)


def _quantize_query(call: QuantizeQueryCall) -> None:
    q, weights = call.q, call.weights
    rows, heads, dim = q.shape
    lanes_shift = min(((dim - 1) // CHUNK).bit_length(), 5)
    params = _QUANTIZE_QUERY.params.fill(
        q=q.data_ptr(),
        weights=weights.data_ptr(),
        out=call.out.data_ptr(),
        out_weights=call.out_weights.data_ptr(),
        row_stride=byte_stride(q, 0),
        head_stride=byte_stride(q, 1),
        weights_stride=byte_stride(weights, 0),
        num_vectors=rows * heads,
        heads=heads,
        dim=dim,
        type=CODE_OF_DTYPE[q.dtype],
        weights_type=CODE_OF_DTYPE[weights.dtype],
        out_type=CODE_OF_DTYPE[call.dtype],
        lanes_shift=lanes_shift,
        scale=call.scale,
    )
    launch_threads(_QUANTIZE_QUERY, q, rows * heads << lanes_shift, params)


STORE = PortableOp(_store, (_STORE,), _cache_objections, features=("rope",))
GATHER = PortableOp(_gather, (_GATHER,), _cache_objections)
QUANTIZE_QUERY = PortableOp(_quantize_query, (_QUANTIZE_QUERY,))
