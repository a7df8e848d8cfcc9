"""`indexer_logits`, as batched matrix products over tiles of rows and positions.

Adjacent rows that share their keys form a group, whose keys are read once. A logit's bits must not depend on its tile,
so dots are taken in float64, which is exact for 8-bit inputs and leaves others 29 guard bits, and heads are summed in
a fixed order. On a device without float64 the dots are as reproducible as its fp32 matmul.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops.backends.torch import codec, limits
from sieveops.backends.torch.indices import BYTES_PER_INDEX, RowView
from sieveops.backends.torch.storage import BYTES_PER_ELEMENT, inside, read_factored
from sieveops.dispatch import IndexerLogitsCall

_FEWEST_COLUMNS = 64
_SHARED_COLUMNS = 256  # a large group is cut into runs of rows that leave a tile room for this many positions


def indexer_logits(call: IndexerLogitsCall) -> None:
    if call.clean:
        call.out.fill_(-torch.inf)
    view = RowView(call.batch, call.cache, len(call.q))
    _, heads, dim = call.q.shape
    key_bytes, query_bytes, cell_bytes = dim * BYTES_PER_ELEMENT + BYTES_PER_INDEX, heads * dim * 16, heads * 8 + 32

    def fitting(item_bytes: int) -> int:
        return limits.fitting(item_bytes, call.q.device, call.scratch_bytes)

    for span, group in _equal_groups(call, view):
        longest = view.longest(span)
        together = min(group, fitting(2 * (query_bytes + min(longest, _SHARED_COLUMNS) * cell_bytes)))
        column_bytes = key_bytes + together * cell_bytes
        step = max(fitting(2 * column_bytes), _FEWEST_COLUMNS)
        groups = fitting(together * query_bytes + min(longest, step) * column_bytes) if together == group else 1
        for block in runs(span.stop, groups * group, span.start):
            for rows in runs(block.stop, groups * together, block.start):
                _score_rows(call, view, rows, min(together, rows.stop - rows.start), step)


def _equal_groups(call: IndexerLogitsCall, view: RowView) -> Iterator[tuple[slice, int]]:
    """Spans of rows, each with the size of every group in it."""
    batch, num_rows = call.batch, len(call.q)
    if batch.starts is None and (batch.block_table is None or batch.num_requests <= 1):
        yield slice(0, num_rows), num_rows
    elif batch.starts is None and batch.cu_seqlens_q is None:
        yield slice(0, num_rows), num_rows // batch.num_requests
    elif not limits.is_host(call.q.device):
        yield slice(0, num_rows), 1
    else:
        sizes, repeats = view.origins.unique_consecutive(return_counts=True)[1].unique_consecutive(return_counts=True)
        first = 0
        for size, count in zip(sizes.tolist(), repeats.tolist(), strict=True):
            yield slice(first, first + size * count), size
            first += size * count


def _score_rows(call: IndexerLogitsCall, view: RowView, rows: slice, group: int, step: int) -> None:
    _, heads, dim = call.q.shape
    device, dtype = call.q.device, limits.matmul_dtype(call.q.device)
    queries = codec.widen(call.q[rows]).to(dtype).reshape(-1, group * heads, dim)
    weights = call.weights[rows].to(dtype).reshape(-1, group, heads, 1)
    for columns in runs(view.longest(rows), step):
        positions = torch.arange(columns.start, columns.stop, device=device)
        slots = view.slots(slice(rows.start, rows.stop, group), positions)
        stored = inside(slots, call.cache)
        keys, scales = read_factored(call.cache, torch.where(stored, slots, 0), dim)
        logits = _sum_heads(torch.bmm(queries, keys.to(dtype).mT).unflatten(1, (group, heads)).relu_().mul_(weights))
        if scales is not None:
            logits.mul_(scales.mT)
        logits = logits.float()
        if call.out_dtype == torch.float16:
            logits.clamp_(torch.finfo(torch.float16).min, torch.finfo(torch.float16).max)
        seen = stored[:, None] & (positions < view.lengths[rows].view(-1, group, 1))
        call.out[rows, columns] = torch.where(seen, logits, -torch.inf).flatten(0, 1)
        del keys, logits  # or they would outlive the next tile's allocations


def _sum_heads(terms: Tensor) -> Tensor:
    """Sums `[groups, rows, heads, positions]` over heads by halving: a reduction's order would follow the shape."""
    heads = terms.shape[2]
    while heads > 1:
        half = heads // 2
        terms[:, :, :half].add_(terms[:, :, heads - half : heads])
        heads -= half
    return terms[:, :, 0]
