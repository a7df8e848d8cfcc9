"""A `Batch` inside a kernel. Its kind is told at run time, so all kinds share one compiled kernel."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.checks import INT32_MAX
from sieveops.backends.triton.lib.language import only_if, span
from sieveops.backends.triton.lib.launch import Long


class BatchView(NamedTuple):
    """A tensor that is absent is stood in for by another, and never read."""

    lengths: Any
    table: Any
    bounds: Any
    starts: Any
    table_stride: Any = Long(0)
    has_lengths: Any = 0
    has_table: Any = 0
    has_starts: Any = 0
    search_steps: Any = 0  # 0 without bounds
    causal_ratio: Any = 0  # 0 unless causal
    num_requests: Any = 1
    rows_each: Any = INT32_MAX
    limit: Any = INT32_MAX


class Paging(NamedTuple):
    """`slot // page_size` is `umulhi(2 * slot, multiplier) >> shift`, which spares a division for every key."""

    num_pages: Any
    page_size: Any
    multiplier: Any
    shift: Any


class Context(NamedTuple):
    """The tokens that one row sees. Position p is entry `start + p` of its table, or of the cache if it has none."""

    length: Any
    start: Any
    table: Any
    has_table: Any


class Tokens(NamedTuple):
    """Places in a cache. The page and offset of one that is not `valid` may hold anything."""

    pages: Any
    offsets: Any
    valid: Any


def view_batch(batch: Batch | None, cache: PagedCache | None, num_rows: int) -> BatchView:
    """With no batch, every row sees the whole cache, and positions are slots."""
    if batch is None:
        assert cache is not None
        return view_windows(None, None, cache.device)
    lengths, table, bounds, starts = batch.lengths, batch.block_table, batch.cu_seqlens_q, batch.starts
    return BatchView(
        lengths,
        lengths if table is None else table,
        lengths if bounds is None else bounds,
        lengths if starts is None else starts,
        table_stride=Long(0 if table is None else table.stride(0)),
        has_lengths=1,
        has_table=int(table is not None),
        has_starts=int(starts is not None),
        search_steps=0 if bounds is None else bounds.shape[0].bit_length(),
        causal_ratio=batch.compress_ratio if batch.is_causal else 0,
        num_requests=batch.num_requests,
        rows_each=max(num_rows // max(batch.num_requests, 1), 1),
        limit=min(batch.length_limit(cache), INT32_MAX),
    )


def view_windows(lengths: Tensor | None, starts: Tensor | None, device: torch.device) -> BatchView:
    """Rows that each see `lengths[t]` entries from `starts[t]`, by default all from 0."""
    unread = torch.empty(0, dtype=torch.int32, device=device)
    return BatchView(
        unread if lengths is None else lengths,
        unread,
        unread,
        unread if starts is None else starts,
        has_lengths=int(lengths is not None),
        has_starts=int(starts is not None),
    )


def view_paging(cache: PagedCache) -> Paging:
    shift = (cache.page_size - 1).bit_length()
    return Paging(cache.num_pages, cache.page_size, Long(-(-(1 << (31 + shift)) // cache.page_size)), shift)


@triton.jit
def find_requests(batch: BatchView, rows: tl.tensor) -> tl.tuple:
    """For one row or a vector: its request (-1 for a padding row), the request's first row, and the row's length."""
    # Every program begins here, so branches spare it the divisions that most batches do not need.
    if batch.search_steps > 0:
        passed = rows * 0
        for step in span(0, batch.search_steps):
            probe = passed + (1 << (batch.search_steps - 1 - step))
            inside = probe - 1 <= batch.num_requests
            passed = tl.where(inside & (tl.load(batch.bounds + probe - 1, inside, other=0) <= rows), probe, passed)
        requests = passed - 1
        owned = (requests >= 0) & (requests < batch.num_requests)
        first = tl.load(batch.bounds + requests, owned, other=0)
        end = tl.load(batch.bounds + requests + 1, owned, other=0)
        owned = owned & (first <= rows) & (rows < end)
    else:
        requests = rows
        if batch.rows_each > 1:
            requests = rows // batch.rows_each
        first, owned = requests * batch.rows_each, requests < batch.num_requests
        end = first + batch.rows_each

    causal = batch.causal_ratio > 0
    given = tl.load(batch.lengths + tl.where(causal, requests, rows), only_if(batch.has_lengths != 0, owned), other=0)
    given = tl.maximum(tl.where(batch.has_lengths != 0, given, batch.limit), 0)
    lengths = tl.where(causal, tl.maximum(given - (end - 1 - rows), 0), given)
    if batch.causal_ratio > 1:
        lengths = lengths // batch.causal_ratio
    return tl.where(owned, requests, -1), first, tl.where(owned, tl.minimum(lengths, batch.limit), 0)


@triton.jit
def context_of(batch: BatchView, row: tl.tensor) -> Context:
    request, _, length = find_requests(batch, row)
    start = tl.load(batch.starts + row, batch.has_starts != 0, other=0)
    return Context(length, start, batch.table + request.to(tl.int64) * batch.table_stride, batch.has_table != 0)


@triton.jit
def tokens_at(paging: Paging, slots: tl.tensor, valid: tl.tensor) -> Tokens:
    multiplier, shift = paging.multiplier.to(tl.uint32), paging.shift.to(tl.uint32)
    pages = (tl.umulhi(slots.to(tl.uint32) << 1, multiplier) >> shift).to(tl.int32)
    return Tokens(pages, slots - pages * paging.page_size, valid)


@triton.jit
def slots_of(paging: Paging, tokens: Tokens) -> tl.tensor:
    return tokens.pages * paging.page_size + tokens.offsets


@triton.jit
def locate(context: Context, paging: Paging, positions: tl.tensor) -> Tokens:
    entries = context.start + positions  # an overflow turns it negative
    pages, offsets, inside = tokens_at(
        paging, entries, (positions >= 0) & (positions < context.length) & (entries >= 0)
    )
    pages = tl.where(
        context.has_table, tl.load(context.table + pages, only_if(context.has_table, inside), other=0), pages
    )
    return Tokens(pages, offsets, inside & (pages >= 0) & (pages < paging.num_pages))


@triton.jit
def locate_tile(context: Context, paging: Paging, first: tl.tensor, KEYS: tl.constexpr, RUN: tl.constexpr) -> Tokens:
    """`locate` for the positions from `first`. Where each `RUN` of them lies in one page, it takes one look-up."""
    steps = tl.arange(0, KEYS)
    if RUN == 1:
        tokens = locate(context, paging, first + steps)
    else:
        pages, offsets = tl.zeros_like(steps), tl.zeros_like(steps)
        for start in tl.static_range(0, KEYS, RUN):
            run, inside = locate(context, paging, first + start), steps >= start
            pages = tl.where(inside, tl.where(run.valid, run.pages, -1), pages)
            offsets = tl.where(inside, run.offsets, offsets)
        tokens = Tokens(pages, offsets + steps % RUN, (pages >= 0) & (steps < context.length - first))
    return tokens
