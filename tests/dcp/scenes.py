"""Seeded requests, held whole and by shard, for comparing `dcp` with one device."""

import torch

import sieveops as so
from sieveops.dcp import Shard

WHOLE = Shard(0, 1)


class Scene:
    """Rows for each request, which any shard can store in shuffled pages of its own. Unused memory holds NaN."""

    def __init__(self, format, rows, page_size=16):
        self.format, self.rows, self.page_size = format, rows, page_size

    @classmethod
    def random(cls, format, dim, lengths, device="cpu", page_size=16):
        return cls(format, [torch.randn(length, dim, device=device) for length in lengths], page_size)

    def held_by(self, shard):
        """The shard's cache and block table."""
        device, size = self.rows[0].device, self.page_size
        width = max(-(-shard.local_length(len(rows)) // size) for rows in self.rows)
        pages = len(self.rows) * width
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(shard.rank))
        table = order.view(len(self.rows), width).to(device, torch.int32)
        cache = so.PagedCache.zeros(self.format, pages, size, dim=self.rows[0].shape[1], device=device)
        for plane in cache.planes:
            plane.view(torch.uint8).fill_(0xFF)
        if self.format == "fp8":
            cache.planes[1].fill_(0.03)
        for request, rows in enumerate(self.rows):
            positions = torch.arange(len(rows), device=device)
            owned = rows[positions // shard.interleave % shard.world_size == shard.rank]
            local = torch.arange(len(owned), device=device)
            so.store(cache, owned, table[request, local // size] * size + local % size)
        return cache, table

    def seq_lens(self):
        return torch.tensor([len(rows) for rows in self.rows], dtype=torch.int32, device=self.rows[0].device)
