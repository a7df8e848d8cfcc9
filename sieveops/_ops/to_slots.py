"""`to_slots`: maps positions to cache slots."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.cache import PagedCache, check_cache
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, cache_traits, size_class
from sieveops._ops.sample import Sample, ints


@record("to_slots")
class ToSlotsCall(Record):
    reads_elements = False

    positions: Tensor
    batch: Batch
    cache: PagedCache
    out: Tensor = result()  # may be `positions`


def to_slots(
    positions: Tensor, batch: Batch, cache: PagedCache, *, out: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """The slots of `positions [T, K]` as int32, and -1 for what a row does not see."""
    call = ToSlotsCall(positions=positions, batch=batch, cache=cache, out=out)  # type: ignore[arg-type]
    TO_SLOTS(call, backend)
    return call.out


class _ToSlots(Op[ToSlotsCall]):
    def check(self, call: ToSlotsCall) -> Tensor:
        shape = check.tensor("positions", call.positions, "TK", check.INDICES)
        device = call.positions.device
        check_batch("batch", call.batch, shape[0], device)
        check_cache("cache", call.cache, device)
        if call.out is not None:
            check.output(call.out, shape, torch.int32, device)
        return call.positions

    def describe(self, call: ToSlotsCall, hardware: Hardware) -> Combination:
        rows, width = call.positions.shape
        traits = cache_traits(call.cache, call.batch)
        return Combination(self.name, hardware, torch.int32, torch.int32, traits, k=width, rows=size_class(rows))

    def allocate(self, call: ToSlotsCall) -> None:
        if call.out is None:
            call.out = call.positions.new_empty(call.positions.shape, dtype=torch.int32)

    def normalize(self, call: ToSlotsCall) -> None:
        call.positions, call.batch = as_int32(call.positions), call.batch._normalized()

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"positions": ints(sample.rows, sample.k), "batch": sample.batch, "cache": sample.cache}


TO_SLOTS = _ToSlots(ToSlotsCall, to_slots)
