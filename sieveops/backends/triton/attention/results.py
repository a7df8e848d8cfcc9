"""Writes attention's softmaxes: finished, or as partials to be joined."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops.backends.triton.lib.language import MINUS_INFINITY, only_if, store_float
from sieveops.backends.triton.lib.softmax import LN_2, LOG2_E
from sieveops.backends.triton.lib.tensor_view import vectors_at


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
    """Unfinished fp32 softmaxes, `[slots, heads, ...]`, of the batch's rows from `first_row`.

    `ranges [rows, caches, 2]` holds the first of a row's slots for a cache, and their number. A row with one cache and
    one split is finished at once, and has no slot.
    """

    sums: Any
    statistics: Any  # the maximum, then the sum
    ranges: Any
    first_row: Any
    num_caches: Any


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
    slot: tl.tensor,
    softmax: tl.tuple,
    columns: tl.tensor,
    value_dim: tl.tensor,
    is_first: tl.tensor,
) -> None:
    """Writes some columns of a `(sum [heads, columns], row_max, row_sum)`, and with `is_first` its statistics.

    A negative `slot` finishes the row.
    """
    weighted, row_max, row_sum = softmax
    live = heads < results.num_heads
    mask = live[:, None] & (columns < value_dim)[None, :]
    if slot < 0:
        out = weighted * normalizer(results, heads, row_max, row_sum)[:, None]
        store_float(vectors_at(results.out, row, heads)[:, None] + columns[None, :], out, mask)
        store_statistics(results, row, heads, row_max, row_sum, only_if(is_first, live))
    else:
        tl.store(vectors_at(partials.sums, slot, heads)[:, None] + columns[None, :], weighted, mask)
        statistics = vectors_at(partials.statistics, slot, heads)
        tl.store(statistics, row_max, only_if(is_first, live))
        tl.store(statistics + 1, row_sum, only_if(is_first, live))
