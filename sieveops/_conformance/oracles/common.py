"""What the oracles share."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._torch_internals import pytree

Rows = Sequence[int] | Tensor | None
INT32_MAX = 2**31 - 1
_CHUNK_ELEMENTS = {"cuda": 1 << 24, "cpu": 1 << 21}


def reachable(*trees: Any) -> Any:
    """Tensors, caches and batches, moved to the CPU unless their device has float64."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor if tensor.is_cuda else tensor.cpu(), trees)


def requests_and_lengths(batch: Batch, num_rows: int) -> tuple[Tensor, Tensor]:
    """Each row's request, and its length as `max_length` alone clamps it."""
    table, device = batch.block_table, batch.lengths.device
    if batch.cu_seqlens_q is not None:
        bounds = saturated(batch.cu_seqlens_q).contiguous()
    else:
        count = len(table) if table is not None else len(batch.lengths) if batch.is_causal else 1
        bounds = torch.arange(count + 1, device=device) * (num_rows // max(count, 1))
    rows = torch.arange(num_rows, device=device)
    owners = torch.searchsorted(bounds, rows, right=True) - 1
    owned = (owners >= 0) & (owners < len(bounds) - 1)
    lengths = torch.zeros_like(rows)
    if batch.is_causal:
        rows_after = bounds[owners[owned] + 1] - 1 - rows[owned]
        lengths[owned] = (saturated(batch.lengths)[owners[owned]] - rows_after) // batch.compress_ratio
    else:
        lengths[owned] = saturated(batch.lengths)[owned]
    return owners.where(owned, 0), lengths.clamp(0, batch.max_length)


class Sight:
    """Which slots the rows of a batch see."""

    def __init__(self, batch: Batch, cache: PagedCache, num_rows: int) -> None:
        self.batch, self.cache, table = batch, cache, batch.block_table
        capacity = cache.num_slots if table is None else table.shape[1] * cache.page_size
        self.width = capacity if batch.max_length is None else batch.max_length
        self.requests, lengths = requests_and_lengths(batch, num_rows)
        self.lengths = lengths.clamp(0, self.width if table is None else min(self.width, capacity))

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """The slots of these rows' positions, and -1 where they do not see."""
        table, page_size = self.batch.block_table, self.cache.page_size
        seen = (positions >= 0) & (positions < self.lengths[rows, None])
        slots = positions.long().where(seen, 0)
        if table is not None and table.numel():
            pages = saturated(table[self.requests[rows, None], slots // page_size])
            slots = pages * page_size + slots % page_size
        elif self.batch.starts is not None:
            slots = slots + saturated(self.batch.starts)[rows, None]
        return slots.where(seen & (slots >= 0) & (slots < self.cache.num_slots), -1)


def joined(latent: Tensor, rope: Tensor | None) -> Tensor:
    return latent.double() if rope is None else torch.cat([latent.double(), rope.double()], -1)


def saturated(indices: Tensor) -> Tensor:
    return indices.long().clamp(-INT32_MAX - 1, INT32_MAX)


def longest_of(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def row_numbers(rows: Rows, main: Tensor) -> Tensor:
    every = torch.arange(len(main), device=main.device)
    return every if rows is None else every[torch.as_tensor(rows, dtype=torch.long).to(main.device)]


def chunks_of(num_rows: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    step = max(_CHUNK_ELEMENTS[device.type] // max(elements_each, 1), 1)
    return (slice(start, start + step) for start in range(0, max(num_rows, 1), step))
