"""What attention's kernels share: walking a row's indices, the running softmax, and writing its result.

Scores are kept in base 2. A softmax over some keys is its `peak` score, the `total` of `2^(score - peak)`, and the
values' sum under those weights.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import Paging, Sight
from sieveops.backends.triton.lib.cache_view import records
from sieveops.backends.triton.lib.language import MINUS_INFINITY, only_if, store_float
from sieveops.backends.triton.small.indices import row_of

LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)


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
    peak: Any
    sink: Any
    has_lse: Any
    has_peak: Any
    has_sink: Any
    num_heads: Any


class Partials(NamedTuple):
    """Unfinished fp32 softmaxes, `[rows x heads, shares, ...]`, of the batch's rows from `first_row`.

    A launch fills the shares from `first_share`. With one share in all, it finishes the rows instead.
    """

    sums: Any
    statistics: Any  # the peak, then the total
    first_row: Any
    first_share: Any
    num_shares: Any


@triton.jit
def count_columns(picks: Picks, sight: Sight, paging: Paging, row: tl.tensor) -> tl.tensor:
    stored = paging.num_pages.to(tl.int64) * paging.page_size - sight.start
    reach = tl.where(sight.has_table, sight.length, tl.maximum(tl.minimum(stored, sight.length), 0).to(tl.int32))
    count = tl.where((picks.has_indices != 0) & (reach > 0), picks.width, reach)
    return tl.minimum(count, tl.load(picks.counts + row, picks.has_counts != 0, other=count))


@triton.jit
def load_positions(picks: Picks, row: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    """-1 from column `count`."""
    inside = (columns >= 0) & (columns < count)
    mask = only_if(picks.has_indices != 0, inside)
    return tl.load(row_of(picks.indices, row) + columns, mask, other=tl.where(inside, columns, -1))


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A peak to subtract: -inf would turn the weights of an empty row into NaN."""
    return tl.where(peak == MINUS_INFINITY, 0.0, peak)


@triton.jit
def advance(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tuple:
    """Takes in a tile of scores. Returns their weights, the factor for the earlier sum, the peak and the total."""
    new_peak = tl.maximum(peak, tl.max(scores, KEY_AXIS))
    origin = finite_or_zero(new_peak)
    weights, decay = tl.exp2(scores - tl.expand_dims(origin, KEY_AXIS)), tl.exp2(peak - origin)
    return weights, decay, new_peak, total * decay + tl.sum(weights, KEY_AXIS)


@triton.jit
def normalizer(results: Results, heads: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """What turns a finished sum into the output: the softmax's division, and the sink's share."""
    sink = tl.load(
        results.sink + heads, only_if(results.has_sink != 0, heads < results.num_heads), other=MINUS_INFINITY
    )
    return tl.where(total == 0, 0.0, 1 / (total + tl.exp2(sink * LOG2_E - peak)))


@triton.jit
def store_statistics(
    results: Results, row: tl.tensor, heads: tl.tensor, peak: tl.tensor, total: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(records(results.lse, row, heads), (peak + tl.log2(total)) * _LN_2, only_if(results.has_lse != 0, mask))
    peak = tl.where(total != total, total, peak * _LN_2)  # a maximum drops NaN
    tl.store(records(results.peak, row, heads), peak, only_if(results.has_peak != 0, mask))


@triton.jit
def store_columns(
    results: Results,
    partials: Partials,
    row: tl.tensor,
    heads: tl.tensor,
    share: tl.tensor,
    softmax: tl.tuple,
    columns: tl.tensor,
    value_dim: tl.tensor,
    is_first: tl.tensor,
) -> None:
    """Writes some columns of a `(sum [heads, columns], peak, total)`, and with `is_first` its statistics."""
    weighted, peak, total = softmax
    live = heads < results.num_heads
    mask = live[:, None] & (columns < value_dim)[None, :]
    if partials.num_shares == 1:
        out = weighted * normalizer(results, heads, peak, total)[:, None]
        store_float(records(results.out, row, heads)[:, None] + columns[None, :], out, mask)
        store_statistics(results, row, heads, peak, total, only_if(is_first, live))
    else:
        pairs, share = (row - partials.first_row) * results.num_heads + heads, partials.first_share + share
        tl.store(records(partials.sums, pairs, share)[:, None] + columns[None, :], weighted, mask)
        statistics = records(partials.statistics, pairs, share)
        tl.store(statistics, peak, only_if(is_first, live))
        tl.store(statistics + 1, total, only_if(is_first, live))
