"""Reaches slots of a cache's field `[pages, page_size, width]` in a way that copies the cache on no device."""

import math

import torch
from torch import Tensor

from sieveops._data.checks import INT32_MAX


def locate_slots(field: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """A contiguous 2-D view of the memory that a field spans, and the rows of it that make up each int64 slot.

    Indexing the strided field itself would have Ascend copy the whole cache first.
    """
    num_pages, page_size, width = field.shape
    page_step, token_step, step = (
        stride if size > 1 else 0 for size, stride in zip(field.shape, field.stride(), strict=True)
    )
    unit = math.gcd(page_step, token_step, width) if step == 1 else 1
    span = (num_pages - 1) * page_step + (page_size - 1) * token_step + (width - 1) * step + 1
    firsts = slots * (token_step // unit)
    if gap := (page_step - page_size * token_step) // unit if num_pages > 1 else 0:
        # Ascend divides int64 on a slow side processor.
        pages = (slots.int() if num_pages * page_size <= INT32_MAX else slots) // page_size
        firsts += pages.long() * gap
    pieces = torch.arange(width // unit, device=slots.device) * step
    return field.as_strided((span // unit, unit), (unit, 1)), (firsts[..., None] + pieces).view(-1)


def read_field(field: Tensor | None, slots: Tensor) -> Tensor:
    assert field is not None
    memory, pieces = locate_slots(field, slots)
    return memory.index_select(0, pieces).view(*slots.shape, field.shape[2])
