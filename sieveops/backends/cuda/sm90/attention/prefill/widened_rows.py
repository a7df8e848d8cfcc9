"""Rows of many heads on an fp8 cache, which read keys that were widened once for all of them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sieveops._data.checks import INT32_MAX
from sieveops.backends.cuda.batch_view import BATCH_VIEW, batch_view, with_tensors_of
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import address, load
from sieveops.backends.cuda.params import I32, POINTER, Struct, Values
from sieveops.backends.cuda.sm90.attention import many_heads
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout
from sieveops.backends.cuda.sm90.attention.plan import KEY_SOURCE, Plan, Shape, with_tasks
from sieveops.backends.cuda.sm90.attention.prefill.routes import (
    ROUTES,
    SCRATCH_BYTES,
    THREADS,
    TIME_MODEL,
    Route,
    Workspace,
    helper_spec,
    listed_launch,
)
from sieveops.backends.cuda.sm90.attention.prefill.widening import PLACEMENT, Widening
from sieveops.dispatch import SparseAttentionCall

_PARAMS = Struct(
    "Params",
    batch=BATCH_VIEW,
    placement=PLACEMENT,
    routes=ROUTES,
    starts=POINTER,
    widened=TIME_MODEL,
    direct=TIME_MODEL,
    width=I32,
)
_ROUTE_ROWS = helper_spec("route_rows", _PARAMS)
_WORKSPACE_WORDS_A_ROW = 3
_SHORTEST_MICROSECONDS = 250  # under this, the extra launches take back the gain


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    if keys.fp8_dim:
        yield from (_ROUTE_ROWS, _listed(keys), _listed(keys.widened))


def prepare(call: SparseAttentionCall, shape: Shape, plan: Plan) -> Route | None:
    if not shape.keys.fp8_dim or plan.microseconds < _SHORTEST_MICROSECONDS:
        return None
    if plan.spec not in many_heads.variants(shape.keys):
        return None
    wide = shape.keys.widened
    models = many_heads.time_model(shape.keys), many_heads.time_model(wide)
    slow, quick = (each.per_key for each in models)
    saving = (slow - quick) * plan.head_groups / plan.blocks
    scratch_bytes = SCRATCH_BYTES - 4 * (_WORKSPACE_WORDS_A_ROW * shape.rows + 4 * THREADS)
    widening = Widening(call, shape, scratch_bytes, saving)
    if not widening.is_worthwhile:
        return None
    workspace = Workspace(shape.rows, starts=call.q.shape[0], **widening.words)
    view = batch_view(call.batch, call.cache, call.q.shape[0])
    fill_routes = ROUTES.partial(
        items=shape.rows,
        rows_each=1,
        rows=shape.rows,
        fast_tasks_each=plan.head_groups,
        direct_tasks_each=plan.head_groups,
        blocks=plan.blocks,
    )
    fill_route_rows = _PARAMS.partial(direct=models[0], widened=models[1], width=min(shape.columns, INT32_MAX))
    fill_source = KEY_SOURCE.partial(
        page_stride=2 * wide.key_dim,
        token_stride=0,
        index_stride=0 if call.indices is None else call.indices.stride(0),
        width=shape.columns,
    )
    attend_widened, attend_directly = (listed_launch(_listed(keys), plan, shape) for keys in (wide, shape.keys))

    def launch(call: SparseAttentionCall, source: Values, common: dict[str, Any]) -> Tensor:
        memory, at = workspace.allocate(call.q)
        batch = with_tensors_of(call.batch, view)
        widening.place(call, at)
        keys = widening.widen(call, source, at)
        routes = fill_routes(fast=at["fast"], direct=at["direct"])
        params = fill_route_rows(batch=batch, placement=widening.placement(at), routes=routes, starts=at["starts"])
        load(_ROUTE_ROWS, shape.partition.device).launch((1, 1, 1), THREADS, 0, params)
        packed = fill_source(
            batch=_packed(batch, at["starts"], widening.capacity),
            records=keys.data_ptr(),
            indices=address(call.indices),
            counts=address(call.counts),
        )
        attend_widened(packed, list=at["fast"], **common)
        attend_directly(source, list=at["direct"], **common)
        return memory

    return launch


def _packed(view: Values, starts: int, num_keys: int) -> Values:
    """The same rows and lengths over the widened keys, in pages of one. `starts` takes the place of any table."""
    fields = dict(zip(BATCH_VIEW.fields, view, strict=True))
    if fields["table"]:
        fields |= {"table": 0, "starts": starts}
    return BATCH_VIEW.fill(**fields | {"num_slots": num_keys, "num_pages": num_keys, "page_size": 1, "page_shift": 0})


def _listed(keys: KeyLayout) -> KernelSpec:
    return with_tasks(next(many_heads.variants(keys)), "listed_rows")
