"""`store`: writes tokens into a cache."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.cache import PagedCache, check_cache
from sieveops._data.tensors import unit_stride
from sieveops._data.transforms import Norm, Rotary, check_hadamard, check_norm, check_rotary, with_unit_strides
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, in_place, record
from sieveops._ops.op import Op, cache_traits, size_class
from sieveops._ops.sample import Sample, floats, ints


@record("store")
class StoreCall(Record):
    cache: PagedCache = in_place()
    values: Tensor
    slots: Tensor
    rope: Tensor | None = None  # has the dtype of `values`
    norm: Norm | None = None
    rotary: Rotary | None = None
    hadamard: bool = False


def store(
    cache: PagedCache,
    values: Tensor,
    slots: Tensor,
    *,
    rope: Tensor | None = None,
    norm: Norm | None = None,
    rotary: Rotary | None = None,
    hadamard: bool = False,
    backend: str | None = None,
) -> None:
    """Quantises rows to the cache's format and writes them at `slots`.

    `norm`, `rotary` and `hadamard` first do to the row what `transform` does, with no rounding before it is quantised.
    Without them every backend writes the same bytes.

    Args:
        values: `[N, dim]` in bf16, fp16 or fp32, or the latent part when `rope` is given. A format with 512 values
            and a rope also takes rows of 512, and zeroes their rope.
        slots: `[N]`. A slot outside `[0, num_slots)` is skipped. One named twice, or given a non-finite value, is
            left unspecified.
        rope: `[N, r]`, the rest of each row; r may be 0.
    """
    call = StoreCall(cache=cache, values=values, slots=slots, rope=rope, norm=norm, rotary=rotary, hadamard=hadamard)
    STORE(call, backend)


class _Store(Op[StoreCall]):
    keeps_int64 = True

    def check(self, call: StoreCall) -> Tensor:
        count, width = check.tensor("values", call.values, "ND", check.FLOATS)
        device = call.values.device
        check_cache("cache", call.cache, device)
        check.shaped("slots", call.slots, (count,), check.INDICES, device)
        name = "values"
        if call.rope is not None:
            rope_count, rope_width = check.tensor("rope", call.rope, "Nr", check.FLOATS, device)
            if rope_count != count:
                raise ValueError(f"rope must have {count} rows like values, got shape {list(call.rope.shape)}")
            name, width = "values and rope together", width + rope_width
            if rope_width == 0:
                call.rope = None
        if width != call.cache.dim and width not in call.cache.layout.widths:
            check.wrong_width(name, call.cache.layout.widths, call.cache.format, width)
        if call.norm is not None:
            check_norm(call.norm, width, device)
        if call.rotary is not None:
            call.rotary = check_rotary(call.rotary, count, width, device)
        call.hadamard = check_hadamard(call.hadamard, width)
        return call.values

    def describe(self, call: StoreCall, hardware: Hardware) -> Combination:
        count, width = call.values.shape
        dtype = call.values.dtype
        if call.rope is not None:
            width += call.rope.shape[1]
            dtype = dtype if dtype == call.rope.dtype else torch.float32
        traits = cache_traits(call.cache)
        return Combination(self.name, hardware, dtype, None, traits, dim=width, rows=size_class(count))

    def allocate(self, call: StoreCall) -> None:
        pass

    def is_empty(self, call: StoreCall) -> bool:
        return call.slots.shape[0] == 0 or call.cache.num_pages == 0

    def normalize(self, call: StoreCall) -> None:
        if call.rope is not None:
            if call.rope.dtype != call.values.dtype:
                call.values, call.rope = call.values.float(), call.rope.float()
            call.rope = unit_stride(call.rope)
        call.values, call.slots = unit_stride(call.values), unit_stride(call.slots)
        call.norm, call.rotary = with_unit_strides(call.norm), with_unit_strides(call.rotary)

    def sample(self, sample: Sample) -> dict[str, Any]:
        values = floats(sample.rows, sample.dim, dtype=sample.activation_dtype)
        return {"cache": sample.cache, "values": values, "slots": ints(sample.rows)}


STORE = _Store(StoreCall, store)
