"""What attention's kernels share: walking a row's indices, and writing its softmax, finished or partial."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import Context, Paging
from sieveops.backends.triton.lib.language import MINUS_INFINITY, only_if, store_float
from sieveops.backends.triton.lib.softmax import LN_2, LOG2_E
from sieveops.backends.triton.lib.tensor_view import row_of, vectors_at


class Picks(NamedTuple):
    """The indices to attend to. Without them, column c stands for position c."""

    indices: Any
    counts: Any
    width: Any
    has_indices: Any
    has_counts: Any


class Results(NamedTuple):
    """Where the finished rows go. A tensor that is absent is stood in for by another."""

    out: Any
    lse: Any
    row_max: Any
    sink: Any
    has_lse: Any
    has_max: Any
    has_sink: Any
    num_heads: Any


class Partials(NamedTuple):
    """Unfinished fp32 softmaxes, `[rows x heads, splits, ...]`, of the batch's rows from `first_row`.

    A launch fills the splits from `first_split`. With one split in all, it finishes the rows instead.
    """

    sums: Any
    statistics: Any  # the maximum, then the sum
    first_row: Any
    first_split: Any
    num_splits: Any


@triton.jit
def count_columns(picks: Picks, context: Context, paging: Paging, row: tl.tensor) -> tl.tensor:
    stored = paging.num_pages.to(tl.int64) * paging.page_size - context.start
    reach = tl.where(context.has_table, context.length, tl.maximum(tl.minimum(stored, context.length), 0).to(tl.int32))
    count = tl.where((picks.has_indices != 0) & (reach > 0), picks.width, reach)
    return tl.minimum(count, tl.load(picks.counts + row, picks.has_counts != 0, other=count))


@triton.jit
def load_positions(picks: Picks, row: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    """-1 from column `count`."""
    inside = (columns >= 0) & (columns < count)
    mask = only_if(picks.has_indices != 0, inside)
    return tl.load(row_of(picks.indices, row) + columns, mask, other=tl.where(inside, columns, -1))


@triton.jit
def normalizer(results: Results, heads: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """What turns a finished sum into the output: the softmax's division, and the sink's share."""
    sink = tl.load(
        results.sink + heads, only_if(results.has_sink != 0, heads < results.num_heads), other=MINUS_INFINITY
    )
    return tl.where(row_sum == 0, 0.0, 1 / (row_sum + tl.exp2(sink * LOG2_E - row_max)))


@triton.jit
def store_statistics(
    results: Results, row: tl.tensor, heads: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(
        vectors_at(results.lse, row, heads), (row_max + tl.log2(row_sum)) * LN_2, only_if(results.has_lse != 0, mask)
    )
    row_max = tl.where(row_sum != row_sum, row_sum, row_max * LN_2)  # a maximum drops NaN
    tl.store(vectors_at(results.row_max, row, heads), row_max, only_if(results.has_max != 0, mask))


@triton.jit
def store_columns(
    results: Results,
    partials: Partials,
    row: tl.tensor,
    heads: tl.tensor,
    split: tl.tensor,
    softmax: tl.tuple,
    columns: tl.tensor,
    value_dim: tl.tensor,
    is_first: tl.tensor,
) -> None:
    """Writes some columns of a `(sum [heads, columns], row_max, row_sum)`, and with `is_first` its statistics."""
    weighted, row_max, row_sum = softmax
    live = heads < results.num_heads
    mask = live[:, None] & (columns < value_dim)[None, :]
    if partials.num_splits == 1:
        out = weighted * normalizer(results, heads, row_max, row_sum)[:, None]
        store_float(vectors_at(results.out, row, heads)[:, None] + columns[None, :], out, mask)
        store_statistics(results, row, heads, row_max, row_sum, only_if(is_first, live))
    else:
        pairs, split = (row - partials.first_row) * results.num_heads + heads, partials.first_split + split
        tl.store(vectors_at(partials.sums, pairs, split)[:, None] + columns[None, :], weighted, mask)
        statistics = vectors_at(partials.statistics, pairs, split)
        tl.store(statistics, row_max, only_if(is_first, live))
        tl.store(statistics + 1, row_sum, only_if(is_first, live))
