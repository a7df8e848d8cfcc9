"""Finds the rows that see so few positions that `indexer_topk` must return them all."""

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.ordering import marked_columns


def first_seen_positions(batch: Batch, cache: PagedCache, lengths: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's first k seen positions as int32 `[T, k]`, padded with -1, and whether those are all that it sees.

    `lengths` are the rows' clamped lengths. A position below its row's length is still unseen outside the cache.
    """
    ranks, table = torch.arange(k, dtype=torch.int32, device=lengths.device), batch.block_table
    if table is None or table.numel() == 0:
        starts = torch.zeros_like(lengths, dtype=torch.int64) if batch.starts is None else batch.starts.long()
        first = (-starts).clamp(min=0)
        counts = (torch.minimum(lengths.long(), cache.num_slots - starts) - first).clamp(min=0)
        positions = first[:, None] + ranks
    else:
        page_size, table = cache.page_size, table.index_select(0, batch.row_requests(lengths.shape[0]))
        inside = (table >= 0) & (table < cache.num_pages)
        page_starts = torch.arange(table.shape[1], device=lengths.device) * page_size
        counts = ((lengths[:, None] - page_starts).clamp_(0, page_size) * inside).sum(1)
        # Only a row's last page can be partly seen, so a rank keeps its offset within the page.
        pages, _ = marked_columns(inside, -(-k // page_size))
        positions = pages.index_select(1, ranks // page_size) * page_size + ranks % page_size
    return torch.where(ranks < counts[:, None], positions, -1).to(torch.int32), counts <= k
