"""Finds the rows that see so few positions that `indexer_topk` must return them all."""

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache


def first_seen_positions(batch: Batch, cache: PagedCache, lengths: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's first k seen positions as int32 `[T, k]`, padded with -1, and whether those are all that it sees.

    `lengths` are the rows' clamped lengths. A position below its row's length is still unseen outside the cache.
    """
    ranks = torch.arange(k, device=lengths.device)
    lengths, table = lengths.long(), batch.block_table
    if table is None or table.numel() == 0:
        starts = torch.zeros_like(lengths) if batch.starts is None else batch.starts.long()
        first = (-starts).clamp(min=0)
        counts = (torch.minimum(lengths, cache.num_slots - starts) - first).clamp(min=0)
        positions = first[:, None] + ranks
    else:
        page_size = cache.page_size
        inside = ((table >= 0) & (table < cache.num_pages))[batch.row_requests(lengths.shape[0])]
        page_starts = torch.arange(table.shape[1], device=lengths.device) * page_size
        seen_through = ((lengths[:, None] - page_starts).clamp_(0, page_size) * inside).cumsum(1)
        counts = seen_through[:, -1]
        # Only a row's last page can be partly seen, so a rank keeps its offset within the page.
        pages = torch.searchsorted(seen_through, ranks.expand(lengths.shape[0], k).contiguous(), right=True)
        positions = pages * page_size + ranks % page_size
    return torch.where(ranks < counts[:, None], positions, -1).to(torch.int32), counts <= k
