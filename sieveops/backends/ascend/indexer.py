"""`indexer_topk` on `npu_lightning_indexer` and its quantised form.

The vendor's op knows one shape of request: rows that see one more position each, over pages that all exist. So each
row's table is closed up over its missing pages, and adjacent rows whose lengths rise by one become one request, which
lets the kernel read their keys once. That covers every paged `Batch` with no host synchronisation. The picks come
back in no order; they are sorted here, and rescored if scores are wanted or kept positions must displace some.
"""

from typing import Any

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.chunks import runs
from sieveops._data.elements import E4M3
from sieveops._data.ordering import ascending_order, marked_columns, marked_first
from sieveops.backends.ascend import vendor
from sieveops.backends.ascend.chips import INDEX_DIM, Chip
from sieveops.backends.torch import codec
from sieveops.backends.torch.indices import BYTES_PER_INDEX, RowView
from sieveops.backends.torch.storage import BYTES_PER_ELEMENT, read_factored
from sieveops.backends.torch.topk import best_columns
from sieveops.dispatch import IndexerTopkCall

_CAUSAL = 3
_PER_TOKEN_AND_HEAD = 0


def indexer_topk(call: IndexerTopkCall, chip: Chip) -> None:
    (num_rows, heads, _), chip = call.q.shape, chip.under(vendor.cann_release())
    view = RowView(call.batch, call.cache, num_rows)
    pages = -(-view.limit // call.cache.page_size)
    row_bytes = (call.k + pages) * BYTES_PER_INDEX + chip.indexer_heads[-1] * INDEX_DIM * 4
    keeps = bool(call.keep_first or call.keep_last or call.keep_from is not None)
    if call.return_scores or keeps:
        row_bytes += (call.k + heads) * INDEX_DIM * BYTES_PER_ELEMENT + call.k * heads * 8
    for rows in runs(num_rows, max(call.max_workspace_bytes // row_bytes, 1)):
        call.out[rows] = _pick(call, chip, view, rows, pages) if pages else -1
        if keeps and pages:
            _keep_ends(call, view, rows)
        elif call.out_scores is not None:
            call.out_scores[rows] = _rescore(call, view, rows) if pages else -torch.inf


def _pick(call: IndexerTopkCall, chip: Chip, view: RowView, rows: slice, pages: int) -> Tensor:
    assert call.batch.block_table is not None
    page_size = call.cache.page_size
    table = call.batch.block_table[:, :pages].index_select(0, view.origins[rows])
    table, lengths, columns = _close_up(table, view.lengths[rows], call.cache)
    if len(call.q) > call.batch.num_requests:
        query_ends, key_lengths, table = _causal_runs(view.origins[rows], lengths, table)
    else:
        query_ends, key_lengths = vendor.count_from_one(len(lengths), lengths.device), lengths
    picks = _launch(
        call,
        chip,
        rows,
        actual_seq_lengths_query=query_ends,
        actual_seq_lengths_key=key_lengths,
        block_table=table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=call.k,
        sparse_mode=_CAUSAL,
    )
    picks, present = _ascending(picks[:, 0], lengths[:, None], view.limit)
    kept_pages = (picks // page_size).long()
    return torch.where(present, picks + (columns.gather(1, kept_pages) - kept_pages) * page_size, -1)


def _close_up(table: Tensor, lengths: Tensor, cache: PagedCache) -> tuple[Tensor, Tensor, Tensor]:
    """Drops pages outside the cache: the rows' new tables and lengths, and the column that each entry came from."""
    stored = (table >= 0) & (table < cache.num_pages)
    page_starts = torch.arange(table.shape[1], dtype=torch.int32, device=table.device) * cache.page_size
    lengths = ((lengths[:, None] - page_starts).clamp_(0, cache.page_size) * stored).sum(1, dtype=torch.int32)
    columns = marked_first(stored)
    return table.gather(1, columns).clamp_(0, cache.num_pages - 1), lengths, columns


def _causal_runs(origins: Tensor, lengths: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cumulative query lengths, key lengths and tables of one request a run, and then of empty ones: one a row."""
    continues = (origins[1:] == origins[:-1]) & (lengths[1:] == lengths[:-1] + 1) & (lengths[:-1] > 0)
    (last_rows,), (is_run,) = marked_columns(~torch.cat((continues, continues.new_zeros(1)))[None], len(lengths))
    ends = torch.where(is_run, last_rows.int() + 1, len(lengths))
    return ends, torch.where(is_run, lengths.index_select(0, last_rows), 0), table.index_select(0, last_rows)


def _launch(call: IndexerTopkCall, chip: Chip, rows: slice, **requests: Any) -> Tensor:
    values, _, scales, _ = call.cache.fields
    layout, dtype = call.cache.layout, call.q.dtype
    keys = values[:, :, None].view(dtype)
    heads = chip.indexer_heads if scales is None else chip.quantized_indexer_heads
    # Padding goes through bytes, which every op takes.
    query = vendor.pad_heads(call.q[rows].view(torch.int8), heads).view(dtype)
    weights = vendor.pad_heads(call.weights[rows], heads)
    if layout.scales is None or scales is None:
        weights = weights if chip.takes_fp32_weights else _normalized(weights).to(dtype)
        return vendor.op(vendor.INDEXER)(query, keys, weights, **requests)[0]
    # Magnitudes ride in the query's scale, whose type is at least as precise as that of the weights.
    weights = _normalized(weights)
    return vendor.op(vendor.QUANTIZED_INDEXER)(
        query,
        keys,
        weights.sign().to(torch.bfloat16 if dtype == E4M3 else torch.float16),
        weights.abs().to(layout.scales.dtype),
        scales.view(layout.scales.dtype),
        _PER_TOKEN_AND_HEAD,
        _PER_TOKEN_AND_HEAD,
        **requests,
    )


def _normalized(weights: Tensor) -> Tensor:
    """Each row over its largest magnitude: the ranking is the same, and fp16 neither overflows nor flushes it."""
    return weights / weights.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)


def _ascending(picks: Tensor, lengths: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The picks in order (0 where there is none), and which exist. A short row gets all that it sees."""
    k = picks.shape[1]
    picks = torch.where(lengths <= k, torch.arange(k, dtype=torch.int32, device=picks.device), picks)
    picks = torch.where((picks >= 0) & (picks < lengths), picks, limit)
    picks = picks.gather(1, ascending_order(picks, limit))
    present = picks < limit
    return picks.masked_fill_(~present, 0), present


def _keep_ends(call: IndexerTopkCall, view: RowView, rows: slice) -> None:
    """Picks again among the vendor's k and the kept positions: the best of the others are all among those k."""
    picks, lengths = call.out[rows], view.lengths[rows, None]
    keep_from = lengths - call.keep_last if call.keep_from is None else call.keep_from[rows, None]
    most_last = call.keep_last if call.keep_from is None else call.k - call.keep_first
    ranks = torch.arange(call.keep_first + most_last, dtype=torch.int32, device=picks.device)
    ends = torch.where(ranks < call.keep_first, ranks, lengths - len(ranks) + ranks)
    is_kept = (ranks < call.keep_first) | ((ends >= keep_from) & (ends >= call.keep_first))
    ends = torch.where(is_kept & view.translate(rows, ends)[1], ends, -1)
    positions = torch.cat((torch.where((picks < call.keep_first) | (picks >= keep_from), -1, picks), ends), 1)
    scores = torch.cat((_rescore(call, view, rows), torch.full_like(ends, torch.inf, dtype=torch.float32)), 1)
    order = ascending_order(positions, view.limit)
    positions, scores = positions.gather(1, order), scores.gather(1, order)
    # A short row keeps what scores NaN or -inf too.
    ranking = torch.where(scores > -torch.inf, scores, torch.finfo(torch.float32).min)
    columns, present, _ = best_columns(ranking, positions >= 0, call.k)
    call.out[rows] = torch.where(present, positions.gather(1, columns), -1)
    if call.out_scores is not None:
        call.out_scores[rows] = torch.where(present, scores.gather(1, columns), -torch.inf)


def _rescore(call: IndexerTopkCall, view: RowView, rows: slice) -> Tensor:
    """The fp32 logits of the chosen positions: the vendor returns none for a paged cache."""
    slots, seen = view.translate(rows, call.out[rows])
    keys, scales = read_factored(call.cache, torch.where(seen, slots, 0), INDEX_DIM)
    dots = torch.bmm(codec.widen(call.q[rows]), keys.mT)
    scores = dots.relu_().mul_(call.weights[rows, :, None]).sum(1)
    return torch.where(seen, scores if scales is None else scores * scales[..., 0], -torch.inf)
