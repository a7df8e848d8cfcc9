"""A `Batch` as the `BatchView` of batch.cuh."""

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.checks import INT32_MAX
from sieveops.backends.cuda.params import I32, I64, POINTER, Struct, Values

BATCH_VIEW = Struct(
    "BatchView",
    lengths=POINTER,  # `with_tensors_of` relies on the four pointers' coming first
    table=POINTER,
    bounds=POINTER,
    starts=POINTER,
    table_stride=I64,
    num_slots=I64,
    num_rows=I32,
    num_requests=I32,
    rows_each=I32,
    compress_ratio=I32,
    limit=I32,
    page_size=I32,
    page_shift=I32,
    num_pages=I32,
)


def batch_view(batch: Batch | None, cache: PagedCache, num_rows: int) -> Values:
    """With no batch, every row sees every slot as its own position."""
    page_size, num_pages = cache.page_size, cache.num_pages
    table, requests, ratio, limit = None, 1, 0, num_pages * page_size
    if batch is not None:
        table, requests, ratio = batch.block_table, batch.num_requests, batch.compress_ratio if batch.is_causal else 0
        limit = batch.length_limit(cache) if requests else 0
    view = BATCH_VIEW.fill(
        lengths=0,
        table=0,
        bounds=0,
        starts=0,
        table_stride=0 if table is None else table.stride(0),
        num_slots=num_pages * page_size,
        num_rows=num_rows,
        num_requests=requests,
        rows_each=num_rows // (requests or 1) or 1,
        compress_ratio=ratio,
        limit=min(limit, INT32_MAX),
        page_size=page_size,
        page_shift=-1 if page_size & (page_size - 1) else page_size.bit_length() - 1,
        num_pages=min(num_pages, INT32_MAX),
    )
    return with_tensors_of(batch, view)


def with_tensors_of(batch: Batch | None, view: Values) -> Values:
    """Points the view of a batch with the same shapes and strides at this one, for a prepared launch."""
    if batch is None:
        return view
    table, bounds, starts = batch.block_table, batch.cu_seqlens_q, batch.starts
    addresses = (
        batch.lengths.data_ptr(),
        0 if table is None else table.data_ptr(),
        0 if bounds is None else bounds.data_ptr(),
        0 if starts is None else starts.data_ptr(),
    )
    return addresses + view[4:]
