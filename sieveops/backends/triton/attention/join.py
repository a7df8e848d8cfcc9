"""Joins the splits of an attention call. A program takes a block of columns of a few of a row's heads."""

import triton
import triton.language as tl

from sieveops.backends.triton.attention.results import Partials, Results, normalizer, store_statistics
from sieveops.backends.triton.lib.language import (
    INTERPRETED,
    MINUS_INFINITY,
    only_if,
    span,
    store_float,
)
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.softmax import finite_or_zero
from sieveops.backends.triton.lib.tensor_view import vectors_at

_HEADS = tl.constexpr(64 if INTERPRETED else 1)
_SPLITS = tl.constexpr(8)
_COLUMNS = tl.constexpr(512)
_PROGRAMS = 32  # for each multiprocessor: more would take longer to start than to run, when few rows are split


def join_splits(device: Device, results: Results, partials: Partials, num_rows: int, value_dim: int) -> None:
    """Rows of `partials.sums` must be padded to a multiple of 4."""
    programs_each = triton.cdiv(results.num_heads, _HEADS.value)
    if partials.num_caches == 1:
        programs_each = min(programs_each, triton.cdiv(_PROGRAMS * device.multiprocessors, num_rows))
    grid = (num_rows * programs_each, triton.cdiv(value_dim, _COLUMNS.value))
    device.run(Launch(_join_kernel, grid, (results, partials, programs_each, value_dim)))


@triton.jit
def _join_heads(results: Results, partials: Partials, row: tl.tensor, heads: tl.tensor, value_dim: tl.tensor) -> None:
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    live, padded = heads < results.num_heads, columns < (value_dim + 3) // 4 * 4
    row_max, row_sum = tl.full((_HEADS,), MINUS_INFINITY, tl.float32), tl.zeros((_HEADS,), tl.float32)
    weighted = tl.zeros((_HEADS, _COLUMNS), tl.float32)
    for cache in span(0, partials.num_caches):
        noted = partials.ranges + 2 * (row * partials.num_caches + cache)
        first, count = tl.load(noted), tl.load(noted + 1)
        for split in span(0, count, _SPLITS):
            splits = (split + tl.arange(0, _SPLITS))[None, :]
            present = live[:, None] & (splits < count)
            statistics = vectors_at(partials.statistics, first + splits, heads[:, None])
            maxima, row_sums = tl.load(statistics, present, MINUS_INFINITY), tl.load(statistics + 1, present, 0)
            pointers = vectors_at(partials.sums, first + splits, heads[:, None])[:, :, None] + columns[None, None, :]
            sums = tl.load(pointers, present[:, :, None] & padded[None, None, :], 0)
            earlier, row_max = row_max, tl.maximum(row_max, tl.max(maxima, 1))
            origin = finite_or_zero(row_max)
            decay, factors = tl.exp2(earlier - origin), tl.exp2(maxima - origin[:, None])
            row_sum = row_sum * decay + tl.sum(row_sums * factors, 1)
            weighted = weighted * decay[:, None] + tl.sum(sums * factors[:, :, None], 1)
    row += partials.first_row
    out = weighted * normalizer(results, heads, row_max, row_sum)[:, None]
    pointers = vectors_at(results.out, row, heads)[:, None] + columns[None, :]
    store_float(pointers, out, live[:, None] & (columns < value_dim)[None, :])
    store_statistics(results, row, heads, row_max, row_sum, only_if(tl.program_id(1) == 0, live))


@triton.jit
def _join_kernel(results: Results, partials: Partials, programs_each: tl.tensor, value_dim: tl.tensor) -> None:
    row = tl.program_id(0) // programs_each
    if tl.load(partials.ranges + 2 * row * partials.num_caches) >= 0:
        for first_head in span(tl.program_id(0) % programs_each * _HEADS, results.num_heads, programs_each * _HEADS):
            _join_heads(results, partials, row, first_head + tl.arange(0, _HEADS), value_dim)
