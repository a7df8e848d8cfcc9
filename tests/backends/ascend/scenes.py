"""Small CPU inputs for the Ascend tests."""

import torch

import sieveops as so
from sieveops.conformance import oracle

SCALE = 192**-0.5
QUERY_LENGTHS, KV_LENGTHS = [1, 3, 2], [0, 129, 512]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def paged(format, lengths, page_size=64, dim=None):
    """A cache that is NaN but for each request's tokens, on shuffled pages; and its table, with junk past them."""
    pages = [-(-length // page_size) for length in lengths]
    cache = so.PagedCache.zeros(format, sum(pages) + 2, page_size, dim=dim)
    for plane in cache.planes[: len(cache.layout.token_planes)]:
        plane.view(torch.uint8).fill_(0xFF)
    owned = (torch.randperm(sum(pages)) + 1).split(pages)
    table = torch.full((len(lengths), max(pages) + 1), 1 << 30, dtype=torch.int32)
    for request, length in enumerate(lengths):
        table[request, : pages[request]] = owned[request]
        positions = torch.arange(length)
        slots = table[request, positions // page_size] * page_size + positions % page_size
        oracle.store(cache, torch.randn(length, cache.dim), slots)
    return cache, table


def mixed_batch(format, page_size=64, dim=None):
    """Six rows of three requests, the first of them empty."""
    cache, table = paged(format, KV_LENGTHS, page_size, dim)
    bounds = ints([0, *QUERY_LENGTHS]).cumsum(0).int()
    return cache, so.Batch.causal(ints(KV_LENGTHS), table, cu_seqlens_q=bounds)


def plain_rows(lengths, k, counts=None):
    """Random positions below each length, `counts` or else as many as fit, ascending and then -1."""
    rows = torch.full((len(lengths), k), -1, dtype=torch.int32)
    for row, length in enumerate(lengths):
        chosen = torch.randperm(length)[: k if counts is None else counts[row]].sort().values
        rows[row, : len(chosen)] = chosen
    return rows


def attention(format="bf16_split", heads=4, k=160, width=576, dtype=torch.bfloat16, page_size=64, dim=None):
    """The positional arguments of `sparse_attention` on the mixed batch with plain top-k rows, and the batch."""
    cache, batch = mixed_batch(format, page_size, dim)
    indices = plain_rows(batch.row_lengths(6).tolist(), k)
    return [torch.randn(6, heads, width).to(dtype), cache, indices, SCALE], batch


def index_query(cache, rows, heads=8):
    """A query in the cache's element type, with its weights."""
    q, weights, dtype = torch.randn(rows, heads, cache.dim), torch.randn(rows, heads), cache.layout.query_dtype
    return oracle.quantize_query(q, weights, dtype=dtype) if dtype.itemsize == 1 else (q.to(dtype), weights)
