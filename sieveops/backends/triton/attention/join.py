"""Joins the splits of an attention call. A program takes a block of columns of a few (row, head) pairs."""

import triton
import triton.language as tl

from sieveops.backends.triton.attention.results import Partials, Results, normalizer, store_statistics
from sieveops.backends.triton.lib.language import INTERPRETED, MINUS_INFINITY, only_if, span, store_float
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.softmax import finite_or_zero
from sieveops.backends.triton.lib.tensor_view import vectors_at

_PAIRS = tl.constexpr(64 if INTERPRETED else 1)
_SPLITS = tl.constexpr(8)
_COLUMNS = tl.constexpr(512)


def join_splits(device: Device, results: Results, partials: Partials, num_pairs: int, value_dim: int) -> None:
    """Rows of `partials.sums` must be padded to a multiple of 4."""
    grid = (triton.cdiv(num_pairs, _PAIRS.value), triton.cdiv(value_dim, _COLUMNS.value))
    device.run(Launch(_join_kernel, grid, (results, partials, num_pairs, value_dim)))


@triton.jit
def _join_kernel(results: Results, partials: Partials, num_pairs: tl.tensor, value_dim: tl.tensor) -> None:
    pairs = tl.program_id(0) * _PAIRS + tl.arange(0, _PAIRS)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    live, padded = pairs < num_pairs, columns < (value_dim + 3) // 4 * 4
    row_max, row_sum = tl.full((_PAIRS,), MINUS_INFINITY, tl.float32), tl.zeros((_PAIRS,), tl.float32)
    weighted = tl.zeros((_PAIRS, _COLUMNS), tl.float32)
    for first in span(0, partials.num_splits, _SPLITS):
        splits = (first + tl.arange(0, _SPLITS))[None, :]
        present = live[:, None] & (splits < partials.num_splits)
        statistics = vectors_at(partials.statistics, pairs[:, None], splits)
        maxima, row_sums = tl.load(statistics, present, MINUS_INFINITY), tl.load(statistics + 1, present, 0)
        pointers = vectors_at(partials.sums, pairs[:, None], splits)[:, :, None] + columns[None, None, :]
        sums = tl.load(pointers, present[:, :, None] & padded[None, None, :], 0)
        earlier, row_max = row_max, tl.maximum(row_max, tl.max(maxima, 1))
        decay, factors = tl.exp2(earlier - finite_or_zero(row_max)), tl.exp2(maxima - finite_or_zero(row_max)[:, None])
        row_sum = row_sum * decay + tl.sum(row_sums * factors, 1)
        weighted = weighted * decay[:, None] + tl.sum(sums * factors[:, :, None], 1)
    rows, heads = partials.first_row + pairs // results.num_heads, pairs % results.num_heads
    out = weighted * normalizer(results, heads, row_max, row_sum)[:, None]
    pointers = vectors_at(results.out, rows, heads)[:, None] + columns[None, :]
    store_float(pointers, out, live[:, None] & (columns < value_dim)[None, :])
    store_statistics(results, rows, heads, row_max, row_sum, only_if(tl.program_id(1) == 0, live))
