"""Widens the quantised keys that many rows read into bf16 scratch, once."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sieveops.backends.cuda.batch_view import BATCH_VIEW, batch_view, with_tensors_of
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import F32, I32, POINTER, Struct, Values
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout, holds_fp4
from sieveops.backends.cuda.sm90.attention.plan import KEY_SOURCE, Shape
from sieveops.backends.cuda.sm90.attention.prefill.routes import THREADS, helper_spec
from sieveops.dispatch import SparseAttentionCall

MICROSECONDS_A_KEY = 0.0007
PLACEMENT = Struct("Placement", firsts=POINTER, ends=POINTER, has_hole=POINTER, requests=I32)

_PLACE_PARAMS = Struct("Params", batch=BATCH_VIEW, placement=PLACEMENT, capacity=I32, width=I32, fewest_rows_a_key=F32)
_PLACE = helper_spec("place_requests", _PLACE_PARAMS, ("THREADS", THREADS))
_WIDEN_PARAMS = Struct("WidenParams", source=KEY_SOURCE, placement=PLACEMENT, readers=POINTER, out=POINTER)
_WIDEN_THREADS, _WIDEN_BLOCKS_AN_SM = 256, 8  # the first as in widen_keys.cu
_PAYBACK = 2  # how many times its cost widening must be expected to save


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    if keys.fp8_dim:
        yield from (_PLACE, _widen_spec(keys, fp4=False))
    if keys.microscaled:
        yield _widen_spec(keys, fp4=True)


class Widening:
    """The launches for calls of one signature.

    Attributes:
        is_worthwhile: false if the shapes alone show that no request would be widened.
        capacity: how many keys the scratch holds.
        words: what it needs of the workspace.
    """

    def __init__(self, call: SparseAttentionCall, shape: Shape, scratch_bytes: int, saving_a_read: float) -> None:
        """`saving_a_read` is in microseconds of the whole GPU, for each row that reads a key."""
        batch, cache, rows = call.batch, call.cache, call.q.shape[0]
        has_table = batch is not None and batch.block_table is not None
        self._requests = batch.num_requests if batch and has_table else 1
        most_keys = self._requests * batch.length_limit(cache) if batch and has_table else cache.num_slots
        fewest_rows_a_key = _PAYBACK * MICROSECONDS_A_KEY / saving_a_read
        self._dim, self._device = shape.keys.key_dim, shape.partition.device
        paying = int(rows * shape.columns / fewest_rows_a_key)
        self.capacity = min(most_keys, paying, scratch_bytes // (2 * self._dim))
        # A row reads a key about once, so only a request of many rows can pay.
        most_rows = rows - self._requests + 1 if batch and batch.cu_seqlens_q is not None else rows // self._requests
        has_room = self._requests <= THREADS and self.capacity >= (1 if has_table else most_keys)
        self.is_worthwhile = has_room and most_rows >= fewest_rows_a_key
        self.words = {"firsts": self._requests, "ends": self._requests, "has_hole": 1}
        self._view, self._widen_spec = batch_view(batch, cache, rows), _widen_spec(shape.keys, fp4=holds_fp4(cache))
        self._blocks = _WIDEN_BLOCKS_AN_SM * shape.partition.sms
        self._fill_place = _PLACE_PARAMS.partial(
            capacity=self.capacity, width=shape.columns, fewest_rows_a_key=fewest_rows_a_key
        )

    def placement(self, at: dict[str, int]) -> Values:
        return PLACEMENT.fill(firsts=at["firsts"], ends=at["ends"], has_hole=at["has_hole"], requests=self._requests)

    def count_address(self, at: dict[str, int]) -> int:
        """Where the number of widened keys lies."""
        return at["ends"] + 4 * (self._requests - 1)

    def place(self, call: SparseAttentionCall, at: dict[str, int]) -> None:
        params = self._fill_place(batch=with_tensors_of(call.batch, self._view), placement=self.placement(at))
        load(_PLACE, self._device).launch((1, 1, 1), THREADS, 0, params)

    def widen(self, call: SparseAttentionCall, source: Values, at: dict[str, int], readers: int = 0) -> Tensor:
        keys = call.q.new_empty((self.capacity, self._dim), dtype=torch.bfloat16)
        params = _WIDEN_PARAMS.fill(source=source, placement=self.placement(at), readers=readers, out=keys.data_ptr())
        load(self._widen_spec, self._device).launch((self._blocks, 1, 1), _WIDEN_THREADS, 0, params)
        return keys


def _widen_spec(keys: KeyLayout, *, fp4: bool) -> KernelSpec:
    return helper_spec("widen_keys", _WIDEN_PARAMS, *keys.defines, ("FP4_RECORDS", fp4))
