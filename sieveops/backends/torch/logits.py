"""`indexer_logits` and `block_logits`, as batched matrix products over tiles of rows and positions.

Adjacent rows that share their keys form a group, whose keys are read once. A logit's bits must not depend on its tile,
so dots are taken in float64, which is exact for 8-bit inputs and leaves others 29 guard bits, and heads are summed in
a fixed order. On a device without float64 the dots are as reproducible as its fp32 matmul.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.candidates import block_positions
from sieveops._data.chunks import runs
from sieveops._ops.block_logits import BlockLogitsCall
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


def block_logits(call: BlockLogitsCall) -> None:
    (num_rows, heads, dim), width = call.q.shape, call.out.shape[1]
    view = RowView(call.batch, call.cache, num_rows)
    call.out.fill_(-torch.inf)
    if view.limit == 0:
        return
    column_bytes = dim * BYTES_PER_ELEMENT + 2 * BYTES_PER_INDEX + heads * 8
    step = min(max(limits.fitting(2 * column_bytes, call.device, call.scratch_bytes), _FEWEST_COLUMNS), width)
    row_bytes = heads * dim * 16 + step * column_bytes + width * 16
    for rows in runs(num_rows, limits.fitting(row_bytes, call.device, call.scratch_bytes)):
        operands, positions = _operands(call, rows, 1), block_positions(call.blocks[rows], call.block_size)
        for columns in runs(width, step):
            slots, seen = view.translate(rows, positions[:, columns])
            if not limits.is_host(call.device) or seen.any():
                logits = _score_slots(*operands, call.cache, torch.where(seen, slots, 0))
                call.out[rows, columns] = torch.where(seen, logits[:, 0], -torch.inf)


def _operands(call: IndexerLogitsCall | BlockLogitsCall, rows: slice, group: int) -> tuple[Tensor, Tensor]:
    """The queries as `[groups, rows * heads, dim]`, and the weights as `[groups, rows, heads, 1]`."""
    (_, heads, dim), dtype = call.q.shape, limits.matmul_dtype(call.q.device)
    queries = codec.widen(call.q[rows]).to(dtype).reshape(-1, group * heads, dim)
    return queries, call.weights[rows].to(dtype).reshape(-1, group, heads, 1)


def _score_slots(queries: Tensor, weights: Tensor, cache: PagedCache, slots: Tensor) -> Tensor:
    """The fp32 logits `[groups, rows, n]` of `slots [groups, n]`, which lie inside the cache."""
    keys, scales = read_factored(cache, slots, queries.shape[2])
    products = torch.bmm(queries, keys.to(queries.dtype).mT).unflatten(1, weights.shape[1:3])
    logits = _sum_heads(products.relu_().mul_(weights))
    return (logits if scales is None else logits.mul_(scales.mT)).float()


def _score_rows(call: IndexerLogitsCall, view: RowView, rows: slice, group: int, step: int) -> None:
    operands = _operands(call, rows, group)
    for columns in runs(view.longest(rows), step):
        positions = torch.arange(columns.start, columns.stop, device=call.device)
        slots = view.slots(slice(rows.start, rows.stop, group), positions)
        stored = inside(slots, call.cache)
        logits = _score_slots(*operands, call.cache, torch.where(stored, slots, 0))
        if call.out_dtype == torch.float16:
            logits.clamp_(torch.finfo(torch.float16).min, torch.finfo(torch.float16).max)
        seen = stored[:, None] & (positions < view.lengths[rows].view(-1, group, 1))
        call.out[rows, columns] = torch.where(seen, logits, -torch.inf).flatten(0, 1)
        del logits  # or it would outlive the next tile's allocations


def _sum_heads(terms: Tensor) -> Tensor:
    """Sums `[groups, rows, heads, positions]` over heads by halving: a reduction's order would follow the shape."""
    heads = terms.shape[2]
    while heads > 1:
        half = heads // 2
        terms[:, :, :half].add_(terms[:, :, heads - half : heads])
        heads -= half
    return terms[:, :, 0]
