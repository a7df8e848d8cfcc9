"""Packs a `Batch` as the `BatchView` of batch.cuh."""

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.checks import INT32_MAX

BATCH_VIEW = "4P2q8i"


def batch_addresses(batch: Batch | None) -> tuple[int, int, int, int]:
    """The first four fields. The others follow from shapes and strides, so a prepared launch may keep them."""
    if batch is None:
        return 0, 0, 0, 0
    table, bounds, starts = batch.block_table, batch.cu_seqlens_q, batch.starts
    return (
        batch.lengths.data_ptr(),
        0 if table is None else table.data_ptr(),
        0 if bounds is None else bounds.data_ptr(),
        0 if starts is None else starts.data_ptr(),
    )


def batch_view(batch: Batch | None, cache: PagedCache, num_rows: int) -> tuple[int, ...]:
    """With no batch, every row sees every slot as its own position."""
    page_size, num_pages = cache.page_size, cache.num_pages
    num_slots = num_pages * page_size
    shift = -1 if page_size & (page_size - 1) else page_size.bit_length() - 1
    pages = (page_size, shift, min(num_pages, INT32_MAX))
    if batch is None:
        return (0, 0, 0, 0, 0, num_slots, num_rows, 1, max(num_rows, 1), 0, min(num_slots, INT32_MAX), *pages)
    table, requests = batch.block_table, batch.num_requests
    return (
        *batch_addresses(batch),
        0 if table is None else table.stride(0),
        num_slots,
        num_rows,
        requests,
        max(num_rows // max(requests, 1), 1),
        batch.compress_ratio if batch.is_causal else 0,
        min(batch.length_limit(cache), INT32_MAX) if requests else 0,
        *pages,
    )
