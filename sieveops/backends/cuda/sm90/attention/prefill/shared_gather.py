"""Rows of few heads, which fill the many-heads kernel together with their neighbours and read their keys' union."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops.backends.cuda.batch_view import batch_view
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import F32, I32, POINTER, Struct, Values
from sieveops.backends.cuda.sm90.attention import few_heads, many_heads
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout
from sieveops.backends.cuda.sm90.attention.plan import GROUPS, KEY_SOURCE, Plan, Shape, with_tasks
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
from sieveops.backends.cuda.sm90.attention.prefill.widening import MICROSECONDS_A_KEY, Widening
from sieveops.dispatch import SparseAttentionCall

MOST_HEADS = 16

_GROUP_HEADS, _TILE, _MASK_WORDS, _FEWEST_TILES = 64, 64, 16, 2  # as in groups.cuh
_SHORTEST_MICROSECONDS = 500  # under this, finding unions that do not pay would cost over 5%
_MOST_POSITIONS = 1 << 20  # a bitmap of these and its ranks take 192 KB of shared memory
_MOST_KEYS = 28 << 10  # in a union; each takes a byte
_SHARED_BYTES = 220 << 10
_UNION_BYTES = SCRATCH_BYTES // 4
_BYTES_A_KEY = 4 + 4 * _MASK_WORDS // _TILE
_LIST_BYTES = 4 << 20

_UNION_PARAMS = Struct(
    "UnionParams",
    source=KEY_SOURCE,
    firsts=POINTER,
    slots=POINTER,
    masks=POINTER,
    counts=POINTER,
    costs=POINTER,
    grouped=TIME_MODEL,
    direct=TIME_MODEL,
    head_shift=I32,
    most_keys=I32,
    bitmap_words=I32,
)
_ROUTE_PARAMS = Struct(
    "Params", routes=ROUTES, costs=POINTER, widened_keys=POINTER, given_up=POINTER, microseconds_to_widen=F32
)
_FIND_UNIONS, _ROUTE_GROUPS = helper_spec("find_unions", _UNION_PARAMS), helper_spec("route_groups", _ROUTE_PARAMS)


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    yield from (_FIND_UNIONS, _ROUTE_GROUPS, _grouped(keys), _direct(keys))


def prepare(call: SparseAttentionCall, shape: Shape, plan: Plan) -> Route | None:
    if call.indices is None or plan.microseconds < _SHORTEST_MICROSECONDS:
        return None
    if call.batch is None and call.cache.num_slots > _MOST_POSITIONS:
        return None
    sharing = _SharedGather(call, shape, plan)
    return sharing.launch if sharing.is_worthwhile else None


class _SharedGather:
    def __init__(self, call: SparseAttentionCall, shape: Shape, plan: Plan) -> None:
        self._device, self._head_shift = shape.partition.device, 3 if shape.heads <= 8 else 4
        rows_each = _GROUP_HEADS >> self._head_shift
        self._groups = groups = shape.rows // rows_each
        direct, grouped = few_heads.time_model(shape.keys), many_heads.time_model(shape.keys.widened)
        paying = int(rows_each * shape.columns * direct.per_key / grouped.per_key)
        most_keys = min(paying, _MOST_KEYS, _UNION_BYTES // _BYTES_A_KEY // max(groups, 1)) // _TILE * _TILE
        self.is_worthwhile = 2 * groups >= plan.blocks and most_keys >= max(shape.columns, _FEWEST_TILES * _TILE)
        self._widening = None
        if shape.keys.fp8_dim:
            saving = direct.per_key / plan.blocks / 4  # sharing typically saves over a quarter
            self._widening = Widening(call, shape, SCRATCH_BYTES - _UNION_BYTES - _LIST_BYTES, saving)
            self.is_worthwhile &= self._widening.is_worthwhile
        if not self.is_worthwhile:
            return

        self._mask_words = most_keys // _TILE * _MASK_WORDS
        self._workspace = Workspace(
            shape.rows,
            slots=groups * most_keys,
            masks=groups * self._mask_words,
            counts=groups,
            costs=2 * groups,
            given_up=groups,
            **(self._widening.words if self._widening else {}),
        )
        positions = call.cache.num_slots if call.batch is None else call.batch.length_limit(call.cache)
        bitmap_words = -(-min(positions, _MOST_POSITIONS) // 32)
        self._shared_bytes = most_keys + 6 * bitmap_words
        # Several small blocks cover each other's waits, where shared memory has room for them.
        self._threads = THREADS // next(count for count in (4, 2, 1) if count * self._shared_bytes <= _SHARED_BYTES)
        self._fill_unions = _UNION_PARAMS.partial(
            grouped=grouped, direct=direct, head_shift=self._head_shift, most_keys=most_keys, bitmap_words=bitmap_words
        )
        self._fill_routes = ROUTES.partial(
            items=groups,
            rows_each=rows_each,
            rows=shape.rows,
            fast_tasks_each=1,
            direct_tasks_each=rows_each,
            blocks=plan.blocks,
        )
        read = call.cache
        if self._widening:
            read = PagedCache.zeros("bf16", self._widening.capacity, 1, dim=shape.keys.key_dim, device="meta")
        page_stride, token_stride, _ = (2 * stride for stride in read.fields.values.stride())
        self._fill_source = KEY_SOURCE.partial(
            batch=batch_view(None, read, groups),
            page_stride=page_stride,
            token_stride=token_stride,
            index_stride=most_keys,
            width=most_keys,
        )
        unsplit = next(many_heads.plans(shape._replace(keys=shape.keys.widened, rows=groups, heads=_GROUP_HEADS)))
        self._attend_grouped = listed_launch(_grouped(shape.keys), unsplit, shape)
        self._attend_directly = listed_launch(_direct(shape.keys), plan, shape)

    def launch(self, call: SparseAttentionCall, source: Values, common: dict[str, Any]) -> Tensor:
        memory, at = self._workspace.allocate(call.q)
        widening = self._widening
        if widening:
            widening.place(call, at)
        lists = {name: at[name] for name in ("slots", "masks", "counts", "costs")}
        params = self._fill_unions(source=source, firsts=at.get("firsts", 0), **lists)
        load(_FIND_UNIONS, self._device).launch((self._groups, 1, 1), self._threads, self._shared_bytes, params)
        params = _ROUTE_PARAMS.fill(
            routes=self._fill_routes(fast=at["fast"], direct=at["direct"]),
            costs=at["costs"],
            widened_keys=widening.count_address(at) if widening else 0,
            given_up=at["given_up"],
            microseconds_to_widen=MICROSECONDS_A_KEY,
        )
        load(_ROUTE_GROUPS, self._device).launch((1, 1, 1), THREADS, 0, params)
        keys = widening.widen(call, source, at, readers=at["fast"]) if widening else call.cache.fields.values
        groups = GROUPS.fill(
            masks=at["masks"],
            given_up=at["given_up"],
            direct_list=at["direct"],
            mask_words=self._mask_words,
            head_shift=self._head_shift,
        )
        unions = self._fill_source(records=keys.data_ptr(), indices=at["slots"], counts=at["counts"])
        self._attend_grouped(unions, list=at["fast"], groups=groups, **common)
        self._attend_directly(source, list=at["direct"], **common)
        return memory


def _grouped(keys: KeyLayout) -> KernelSpec:
    return with_tasks(next(many_heads.variants(keys.widened)), "listed_groups")


def _direct(keys: KeyLayout) -> KernelSpec:
    return with_tasks(next(few_heads.variants(keys)), "listed_rows")
