"""`store` and `gather`. The layout is an argument, so one kernel serves every format."""

from collections.abc import Callable

import torch

from sieveops._data.formats import FORMATS
from sieveops._dispatch.prepared import Prepared
from sieveops.backends.cuda.codec import CHUNK, CODE_OF_DTYPE, ELEMENT
from sieveops.backends.cuda.launch import address
from sieveops.backends.cuda.params import I32, I64, POINTER, Struct
from sieveops.backends.cuda.portable.cache_view import CACHE_VIEW, cache_objections, layout_defines, prepare_cache_view
from sieveops.backends.cuda.portable.kernel import PortableOp, byte_stride, launch_threads, portable_spec
from sieveops.backends.cuda.portable.teams import (
    INDEX_STEPS,
    ODD_STEPS,
    Steps,
    TeamKernel,
    prepare_teams,
    team_objections,
)
from sieveops.dispatch import Combination, GatherCall, StoreCall

_STEPS = ("norm", "rotary", "hadamard")
_STORE = portable_spec(
    "store",
    Struct(
        "Params",
        cache=CACHE_VIEW,
        slots=POINTER,
        values=POINTER,
        rope=POINTER,
        values_stride=I64,
        rope_stride=I64,
        num_rows=I64,
        values_width=I32,
        width=I32,
        type=ELEMENT,
        slots_are_int64=I32,
        threads_per_row=I32,
    ),
)
_TRANSFORMING = TeamKernel("transform_and_store", cache=CACHE_VIEW, slots=POINTER, slots_are_int64=I32)
_GATHER = portable_spec(
    "gather",
    Struct(
        "Params",
        cache=CACHE_VIEW,
        slots=POINTER,
        out=POINTER,
        out_stride=I64,
        num_rows=I64,
        type=ELEMENT,
        slots_are_int64=I32,
        threads_per_row=I32,
    ),
)


@Prepared
def _store(call: StoreCall) -> Callable[[StoreCall], None]:
    steps = Steps(call.norm, call.rotary, call.hadamard)
    return _prepare_transforming_store(call, steps) if any(steps) else _prepare_plain_store(call)


def _prepare_plain_store(call: StoreCall) -> Callable[[StoreCall], None]:
    layout, values, rope, view_of = call.cache.layout, call.values, call.rope, prepare_cache_view(call.cache)
    rows, width = values.shape
    step = layout.write_group if layout.codec.computes_scales else CHUNK
    threads_per_row = -(-call.cache.dim // step) * step // CHUNK
    fill = _STORE.params.partial(
        values_stride=byte_stride(values, 0),
        rope_stride=0 if rope is None else byte_stride(rope, 0),
        num_rows=rows,
        values_width=width,
        width=width + (0 if rope is None else rope.shape[1]),
        type=CODE_OF_DTYPE[values.dtype],
        slots_are_int64=call.slots.dtype == torch.int64,
        threads_per_row=threads_per_row,
    )

    def run(call: StoreCall) -> None:
        slots, values, rope = call.slots.data_ptr(), call.values.data_ptr(), address(call.rope)
        params = fill(cache=view_of(call.cache), slots=slots, values=values, rope=rope)
        launch_threads(_STORE, call.values, rows * threads_per_row, params)

    return run


def _prepare_transforming_store(call: StoreCall, steps: Steps) -> Callable[[StoreCall], None]:
    fixed, view_of = {"slots_are_int64": call.slots.dtype == torch.int64}, prepare_cache_view(call.cache)
    defines = layout_defines(call.cache.layout)
    launch = prepare_teams(_TRANSFORMING, call.values, steps, fixed, defines, back=call.rope, covered=call.cache.dim)

    def run(call: StoreCall) -> None:
        cache, slots = view_of(call.cache), call.slots.data_ptr()
        launch(call.values.data_ptr(), address(call.rope), call.norm, call.rotary, 0, cache=cache, slots=slots)

    return run


def _store_objections(combination: Combination) -> list[str]:
    transforms = not combination.features.isdisjoint(_STEPS)
    return cache_objections(combination) + (team_objections(combination) if transforms else [])


@Prepared
def _gather(call: GatherCall) -> Callable[[GatherCall], None]:
    (rows, dim), view_of = call.out.shape, prepare_cache_view(call.cache)
    threads_per_row = -(-dim // CHUNK)
    fill = _GATHER.params.partial(
        out_stride=byte_stride(call.out, 0),
        num_rows=rows,
        type=CODE_OF_DTYPE[call.out.dtype],
        slots_are_int64=call.slots.dtype == torch.int64,
        threads_per_row=threads_per_row,
    )

    def run(call: GatherCall) -> None:
        params = fill(cache=view_of(call.cache), slots=call.slots.data_ptr(), out=call.out.data_ptr())
        launch_threads(_GATHER, call.out, rows * threads_per_row, params)

    return run


_EXAMPLES = tuple(
    _TRANSFORMING.spec(geometry, **layout_defines(FORMATS[format].layout(dim)))
    for geometry, format, dim in ((INDEX_STEPS, "fp4_index", 128), (ODD_STEPS, "int8_ascend_mla", 576))
)
STORE = PortableOp(_store, (_STORE, *_EXAMPLES), _store_objections, features=("rope", *_STEPS))
GATHER = PortableOp(_gather, (_GATHER,), cache_objections)
