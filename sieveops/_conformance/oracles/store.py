"""The oracle of `store`, and its accuracy rule for rows that are transformed on their way."""

from typing import Any

import torch
from torch import Tensor

from sieveops._conformance.oracles import transform
from sieveops._conformance.oracles.common import joined, reachable
from sieveops._conformance.oracles.rules import between, magnitudes_between
from sieveops._conformance.oracles.stored_bytes import parts_of, quantize, scales_for, write_rows
from sieveops._data.cache import PagedCache
from sieveops._data.transforms import Norm, Rotary


def store(
    cache: PagedCache,
    values: Tensor,
    slots: Tensor,
    *,
    rope: Tensor | None = None,
    norm: Norm | None = None,
    rotary: Rotary | None = None,
    hadamard: bool = False,
) -> None:
    """Writes the bytes that every backend must write. After a norm, a rotation or Hadamard, `stored` is the rule."""
    local, values, slots, rope = reachable(cache, values, slots, rope)
    write_rows(local, transform.transform(joined(values, rope), norm=norm, rotary=rotary, hadamard=hadamard), slots)
    if local.device != cache.device:
        for plane, written in zip(cache.planes, local.planes, strict=True):
            plane.copy_(written)


def stored(cache: PagedCache, values: Tensor, slots: Tensor, *, rope: Tensor | None = None, **steps: Any) -> None:
    """Holds a cache against the `store` call that has written it, given that call's arguments.

    Each scale and element must be what the writers' rule makes of numbers within the margin of the float64 row.
    """
    cache, values, slots, rope = reachable(cache, values, slots, rope)
    parts, inside = parts_of(cache), (slots >= 0) & (slots < cache.num_slots)
    slots, count = slots[inside].long(), parts.values.count
    bounds = transform.reference(joined(values, rope), **steps).bounds
    rows = [torch.nn.functional.pad(each[inside], (0, cache.dim - each.shape[1])) for each in bounds]
    low, high = (each[:, :count] for each in rows)
    if parts.rope:
        between(parts.rope.read(slots), *(each[:, count:].float().to(parts.rope.dtype) for each in rows), name="rope")
    if parts.scales:
        scales = parts.scales.read(slots)
        between(scales, *(scales_for(cache, each) for each in magnitudes_between(low, high)), name="scales")
        scales = scales.repeat_interleave(count // parts.scales.count, 1)
        low, high = (quantize(each, scales, parts.values.dtype) for each in (low, high))
    else:
        low, high = (each.float().to(parts.values.dtype) for each in (low, high))
    between(parts.values.read(slots), low, high, name="values")
