"""`dcp.gather`: collects a sharded prefix into a packed cache, for prefill."""

import torch
import torch.distributed as dist
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache, check_cache
from sieveops._data.fields import read_field
from sieveops._data.ordering import count_not_above, largest_by_group
from sieveops._data.tensors import as_int32
from sieveops._dcp.group import all_gather, check_group
from sieveops._dcp.shard import Shard


def gather(
    cache: PagedCache,
    batch: Batch,
    shard: Shard,
    num_tokens: int,
    *,
    group: "dist.ProcessGroup | None" = None,
    num_rows: int | None = None,
) -> tuple[PagedCache, Batch]:
    """Every token that the batch sees in a new cache, on every rank: request after request, byte for byte.

    It takes one all-gather. A token on a page outside its owner's cache arrives as zeros.

    Args:
        batch: global lengths and `max_length`, with this rank's block table.
        num_tokens: a host-side bound on the sum of the requests' lengths. Tokens past it are left out, and no row of
            the returned batch sees them.
        num_rows: T. Give it with a causal batch of several requests, which does not know T. Without it the new cache
            has pages of one token and the new batch a block table, which the fastest kernels may decline.

    Returns:
        The new cache, and the `Batch` under which the same rows see the same positions in it.
    """
    check_group(shard, group)
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be a Batch, got {type(batch).__name__}")
    check_cache("cache", cache, batch.lengths.device)
    if batch.starts is not None:
        raise ValueError("batch.starts does not say which rows share a request: gather needs a block table instead")
    num_tokens = check.integer("num_tokens", num_tokens, 0)
    if num_rows is None and not batch.is_causal:
        num_rows = batch.lengths.shape[0]
    if num_rows is not None:
        batch._check_rows("batch", check.integer("num_rows", num_rows, 0))

    prefix = Prefix(batch, shard, num_tokens)
    received = all_gather(prefix.read(cache), shard, group)
    needs_table = num_rows is None and batch.num_requests != 1
    return prefix.assemble(received, cache, 1 if needs_table else cache.page_size), prefix.batch(num_rows)


class Prefix:
    """Where each request's tokens lie in the packed cache, and in the buffer that each rank sends.

    Rank 0 owns the most of every request, so all ranks lay their buffers out by its lengths.
    """

    def __init__(self, batch: Batch, shard: Shard, num_tokens: int) -> None:
        self._batch, self._shard, self._num_tokens = batch, shard, num_tokens
        self._max_length = num_tokens if batch.max_length is None else min(batch.max_length, num_tokens)
        wanted = _request_lengths(batch).clamp(0, self._max_length)
        before = _running_total(wanted, batch.num_requests * self._max_length) - wanted
        self._starts = before.clamp(max=num_tokens).int()
        self._lengths = torch.minimum(wanted, num_tokens - self._starts)
        self._shares = Shard(0, shard.world_size, shard.interleave).local_lengths(self._lengths)
        self._share_starts = _running_total(self._shares, num_tokens) - self._shares
        self._sent_tokens = min(num_tokens, num_tokens // shard.world_size + batch.num_requests * shard.interleave)

    def read(self, cache: PagedCache) -> Tensor:
        """This rank's tokens as bytes `[tokens, bytes a token]`."""
        table, device = self._batch.block_table, cache.device
        if cache.num_pages == 0 or self._batch.num_requests == 0 or (table is not None and table.shape[1] == 0):
            return torch.zeros((self._sent_tokens, cache.layout.bytes_per_token), dtype=torch.uint8, device=device)
        requests, local = _locate(self._sent_tokens, self._share_starts, self._shares)
        pages, offsets = (local // cache.page_size).long(), local % cache.page_size
        if table is not None:
            pages = torch.where(pages < table.shape[1], table[requests, pages.clamp(max=table.shape[1] - 1)], -1)
        inside = pages.clamp(0, cache.num_pages - 1)
        if device.type == "cuda":  # which indexes a strided field in place, in one launch
            parts = [field[inside, offsets].contiguous() for field in _fields(cache)]
        else:
            parts = [read_field(field, inside * cache.page_size + offsets) for field in _fields(cache)]
        records = torch.cat([part.view(torch.uint8) for part in parts], 1)
        records.view(torch.int8).masked_fill_((inside != pages)[:, None], 0)  # Ascend refuses uint8 here
        return records

    def assemble(self, received: Tensor, like: PagedCache, page_size: int) -> PagedCache:
        """The packed cache, from every rank's `read`."""
        num_pages = -(-self._num_tokens // page_size)
        packed = PagedCache.zeros(like.format, num_pages, page_size, dim=like.dim, device=like.device)
        if like.layout.scale_rule == "fixed":
            packed.planes[1].copy_(like.planes[1].reshape(1))
        if received.numel() == 0 or self._batch.num_requests == 0:
            return packed
        requests, positions = _locate(packed.num_slots, self._starts, self._lengths)
        world_size, interleave = self._shard.world_size, self._shard.interleave
        runs = positions // interleave
        local = runs // world_size * interleave + positions % interleave
        sources = (runs % world_size).long() * self._sent_tokens + self._share_starts[requests] + local
        used = positions < self._lengths[requests]
        records = received.flatten(0, 1).index_select(0, torch.where(used, sources, 0))
        records.view(torch.int8).masked_fill_(~used[:, None], 0)
        records = records.view(num_pages, page_size, -1)
        fields = [field.view(torch.uint8) for field in _fields(packed)]
        for field, part in zip(fields, records.split([field.shape[2] for field in fields], 2), strict=True):
            field.copy_(part)
        return packed

    def batch(self, num_rows: int | None) -> Batch:
        """The batch over the packed cache."""
        batch, max_length = self._batch, self._max_length
        if num_rows is not None:
            lengths = batch.row_lengths(num_rows)
            if batch.num_requests == 0:
                return Batch(lengths, max_length=max_length)
            requests = batch.row_requests(num_rows)
            lengths = torch.minimum(lengths, self._lengths[requests])
            return Batch(lengths, starts=self._starts[requests], max_length=max_length)
        table = None
        if batch.num_requests != 1:
            positions = torch.arange(max_length, dtype=torch.int32, device=batch.lengths.device)
            table = torch.where(positions < self._lengths[:, None], self._starts[:, None] + positions, -1)
        return Batch.causal(
            batch.lengths,
            table,
            cu_seqlens_q=batch.cu_seqlens_q,
            compress_ratio=batch.compress_ratio,
            max_length=max_length,
        )


def _request_lengths(batch: Batch) -> Tensor:
    """The most that any row of each request sees, as int32 `[B]`."""
    if batch.is_causal:
        return as_int32(batch.lengths) // batch.compress_ratio
    rows = batch.lengths.shape[0]
    return largest_by_group(batch.row_lengths(rows), batch.row_requests(rows), batch.num_requests)


def _running_total(counts: Tensor, bound: int) -> Tensor:
    """In int32 if a total of `bound` fits, since Ascend sums int64 on a slow side processor."""
    return counts.cumsum(0, dtype=torch.int32 if bound <= check.INT32_MAX else torch.int64)


def _locate(count: int, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The run that holds each of `count` places, and the place within it. Places past the end go to the last run."""
    places = torch.arange(count, dtype=torch.int32, device=starts.device)
    runs = count_not_above(starts + lengths, places).clamp(max=starts.shape[0] - 1)
    return runs, places - starts[runs]


def _fields(cache: PagedCache) -> list[Tensor]:
    """The views that hold a token's own bytes."""
    fields = cache.fields._replace(scales=None) if cache.layout.scale_rule == "fixed" else cache.fields
    return [field for field in fields if field is not None]
