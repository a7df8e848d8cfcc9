"""`gather`: reads tokens out of a cache."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.cache import PagedCache, check_cache
from sieveops._data.tensors import unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._dispatch.selection import Kernel
from sieveops._ops.op import Op, cache_traits, size_class
from sieveops._ops.sample import Sample, ints


@record("gather")
class GatherCall(Record):
    cache: PagedCache
    slots: Tensor  # [N]
    dtype: torch.dtype
    out: Tensor = result()  # [N, dim]


def gather(
    cache: PagedCache,
    slots: Tensor,
    *,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Dequantises the rows at `slots`, of any shape, into `[*slots.shape, dim]`.

    A value is its stored element times its scale in fp32, rounded to `dtype` (bf16, fp16 or fp32). A slot outside
    `[0, num_slots)` reads as zeros.
    """
    call = GatherCall(cache=cache, slots=slots, dtype=dtype, out=out)  # type: ignore[arg-type]
    GATHER(call, backend)
    return call.out


class _Gather(Op[GatherCall]):
    keeps_int64 = True

    def check(self, call: GatherCall) -> Tensor:
        shape = check.tensor("slots", call.slots, None, check.INDICES)
        check_cache("cache", call.cache, call.slots.device)
        check.dtype("dtype", call.dtype, check.FLOATS)
        if call.out is not None:
            check.output(call.out, (*shape, call.cache.dim), call.dtype, call.slots.device)
        return call.slots

    def describe(self, call: GatherCall, hardware: Hardware) -> Combination:
        traits, rows = cache_traits(call.cache), size_class(call.slots.numel())
        return Combination(self.name, hardware, None, call.dtype, traits, dim=call.cache.dim, rows=rows)

    def allocate(self, call: GatherCall) -> None:
        if call.out is None:
            call.out = call.slots.new_empty((*call.slots.shape, call.cache.dim), dtype=call.dtype)

    def normalize(self, call: GatherCall) -> None:
        call.slots = unit_stride(call.slots)

    def run(self, call: Any, backend: str | None, device: torch.device, composite: str | None = None) -> Kernel | None:
        if call.slots.dim() == 1:
            return super().run(call, backend, device, composite)
        self.allocate(call)
        in_place = call.out.is_contiguous()
        flat = GatherCall(cache=call.cache, slots=call.slots.reshape(-1), dtype=call.dtype)
        if in_place:
            flat.out = call.out.view(-1, call.cache.dim)
        super().run(flat, backend, device, composite)
        if not in_place:
            call.out.copy_(flat.out.view(call.out.shape))
        return None

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"cache": sample.cache, "slots": ints(sample.rows)}


GATHER = _Gather(GatherCall, gather)
