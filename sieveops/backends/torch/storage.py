"""Reads and writes cache rows: `store`, `gather` and `quantize_query`."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.chunks import runs
from sieveops._data.elements import QUERY_CODECS, Elements
from sieveops._data.fields import locate_slots, read_field
from sieveops.backends.torch import codec, limits
from sieveops.backends.torch.transforms import transformed
from sieveops.dispatch import GatherCall, QuantizeQueryCall, StoreCall

BYTES_PER_ELEMENT = 32  # of temporaries, at most, while an element is read or written


def read_factored(cache: PagedCache, slots: Tensor, width: int) -> tuple[Tensor, Tensor | None]:
    """The first `width` entries at int64 `slots` in fp32, less any scale that covers them all; and that scale.

    The slots must lie inside the cache.
    """
    layout, fields = cache.layout, cache.fields
    values = codec.decode(read_field(fields.values, slots), layout.values.element)
    if layout.scales:
        scales = codec.decode(read_field(fields.scales, slots), layout.scales.element)
        if layout.group == width:
            return values, scales
        values.unflatten(-1, (-1, layout.group)).mul_(scales[..., None])
    if layout.rope and width > layout.values.count:
        values = torch.cat((values, codec.decode(read_field(fields.rope, slots), layout.rope.element)), -1)
    return values, None


def read_rows(cache: PagedCache, slots: Tensor, seen: Tensor, width: int) -> Tensor:
    """The first `width` entries at int64 `slots` in fp32, and zeros where `seen` is false."""
    if cache.num_pages == 0:
        return slots.new_zeros((*slots.shape, width), dtype=torch.float32)
    values, scales = read_factored(cache, torch.where(seen, slots, 0), width)
    if scales is not None:
        values.mul_(scales)
    if limits.is_host(slots.device) and seen.all():
        return values
    return values.masked_fill_(~seen[..., None], 0)


def inside(slots: Tensor, cache: PagedCache) -> Tensor:
    return (slots >= 0) & (slots < cache.num_slots)


def gather(call: GatherCall) -> None:
    cache = call.cache
    for rows in runs(len(call.slots), limits.fitting(cache.dim * BYTES_PER_ELEMENT, cache.device)):
        slots = call.slots[rows].long()
        call.out[rows] = read_rows(cache, slots, inside(slots, cache), cache.dim)


def _put_rows(memory: Tensor, pieces: Tensor, updates: Tensor) -> None:
    memory.index_put_((pieces,), updates)


def store(call: StoreCall, put_rows: Callable[[Tensor, Tensor, Tensor], None] = _put_rows) -> None:
    cache = call.cache
    for rows in runs(len(call.slots), limits.fitting(cache.dim * BYTES_PER_ELEMENT, cache.device)):
        values = call.values[rows] if call.rope is None else torch.cat((call.values[rows], call.rope[rows]), 1)
        values = transformed(values, rows, call.norm, call.rotary, call.hadamard)
        values = torch.nn.functional.pad(values, (0, cache.dim - values.shape[1]))
        # Dropping the skipped rows would need their count on the host. Each repeats a kept row's write instead,
        # and if none is kept, slot 0 is rewritten with its own bytes.
        slots = call.slots[rows].long()
        kept = inside(slots, cache)
        any_kept = kept.any()
        sources = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.float().argmax())
        slots = torch.where(any_kept, slots.index_select(0, sources), 0)
        for field, elements in _encode_rows(cache, values.index_select(0, sources)):
            assert field is not None
            elements = torch.where(any_kept, elements.contiguous().view(field.dtype), read_field(field, slots[:1]))
            memory, pieces = locate_slots(field, slots)
            put_rows(memory, pieces, elements.view(len(pieces), -1))


def _encode_rows(cache: PagedCache, rows: Tensor) -> Iterator[tuple[Tensor | None, Tensor]]:
    """Each of the cache's fields with the elements that fp32 `rows [N, dim]` put in it."""
    layout, fields = cache.layout, cache.fields
    values = rows[:, : layout.values.count]
    if layout.scales is None:
        yield fields.values, codec.encode(values, layout.values.element)
    elif layout.scale_rule == "fixed":
        yield fields.values, codec.encode(values / cache.planes[1].view(1, 1), layout.values.element)
    else:
        groups = values.unflatten(1, (-1, layout.write_group))
        elements, scales = codec.quantize(groups, layout.codec, layout.scales.element)
        scales = scales.expand(-1, -1, layout.write_group // layout.group).flatten(1)
        yield fields.values, elements.flatten(1)
        yield fields.scales, codec.encode(scales, layout.scales.element)
    if layout.rope:
        yield fields.rope, codec.encode(rows[:, layout.values.count :], layout.rope.element)
    if layout.padding:
        yield fields.padding, rows.new_zeros((len(rows), layout.padding.count), dtype=torch.uint8)


def quantize_query(call: QuantizeQueryCall) -> None:
    num_rows, heads, dim = call.q.shape
    for rows in runs(num_rows, limits.fitting(heads * dim * BYTES_PER_ELEMENT, call.q.device)):
        q = transformed(call.q[rows], rows, None, call.rotary, call.hadamard)
        q = codec.rounded_to_mxfp4(q) if call.fp4 else q
        elements, scales = codec.quantize(q, QUERY_CODECS[call.dtype], Elements.FP32)
        call.out.view(elements.dtype)[rows] = elements
        call.out_weights[rows] = call.weights[rows].float() * call.scale * scales[..., 0]
