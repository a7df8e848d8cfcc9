"""Joins softmaxes over disjoint keys: the shares of one attention call, or `merge_partials`' finished parts.

A program takes a block of columns of a few (row, head) pairs. Memory bounds both kernels.
"""

import torch
import triton
import triton.language as tl

from sieveops.backends.triton.attention.softmax import Partials, Results, finite_or_zero, normalizer, store_statistics
from sieveops.backends.triton.lib.cache_view import records
from sieveops.backends.triton.lib.language import INTERPRETED, MINUS_INFINITY, only_if, span, store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch, Long, Strided, strided
from sieveops.dispatch import MergePartialsCall

_PAIRS = tl.constexpr(64 if INTERPRETED else 1)
_SHARES = tl.constexpr(8)
COLUMNS = tl.constexpr(512)


def join_shares(device: Device, results: Results, partials: Partials, num_pairs: int, value_dim: int) -> None:
    """Rows of `partials.sums` must be padded to a multiple of 4."""
    grid = (triton.cdiv(num_pairs, _PAIRS.value), triton.cdiv(value_dim, COLUMNS.value))
    device.run(Launch(_join_kernel, grid, (results, partials, num_pairs, value_dim)))


def merge_partials(call: MergePartialsCall, device: Device) -> None:
    parts, rows, heads, dim = call.outs.shape
    sink = call.out_lse.new_empty(0, dtype=torch.float32) if call.sink is None else call.sink
    sources = (strided(call.outs), strided(call.lses), sink, int(call.sink is not None))
    arguments = (*sources, strided(call.out), strided(call.out_lse), parts, Long(rows * heads), heads, dim)
    grid = (triton.cdiv(rows * heads, _PAIRS.value), triton.cdiv(dim, COLUMNS.value))
    device.run(Launch(_merge_kernel, grid, arguments))


@triton.jit
def _join_kernel(results: Results, partials: Partials, num_pairs: tl.tensor, value_dim: tl.tensor) -> None:
    pairs = tl.program_id(0) * _PAIRS + tl.arange(0, _PAIRS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, padded = pairs < num_pairs, columns < (value_dim + 3) // 4 * 4
    peak, total = tl.full((_PAIRS,), MINUS_INFINITY, tl.float32), tl.zeros((_PAIRS,), tl.float32)
    weighted = tl.zeros((_PAIRS, COLUMNS), tl.float32)
    for first in span(0, partials.num_shares, _SHARES):
        shares = (first + tl.arange(0, _SHARES))[None, :]
        present = live[:, None] & (shares < partials.num_shares)
        statistics = records(partials.statistics, pairs[:, None], shares)
        peaks, totals = tl.load(statistics, present, MINUS_INFINITY), tl.load(statistics + 1, present, 0)
        pointers = records(partials.sums, pairs[:, None], shares)[:, :, None] + columns[None, None, :]
        sums = tl.load(pointers, present[:, :, None] & padded[None, None, :], 0)
        earlier, peak = peak, tl.maximum(peak, tl.max(peaks, 1))
        decay, factors = tl.exp2(earlier - finite_or_zero(peak)), tl.exp2(peaks - finite_or_zero(peak)[:, None])
        total = total * decay + tl.sum(totals * factors, 1)
        weighted = weighted * decay[:, None] + tl.sum(sums * factors[:, :, None], 1)
    rows, heads = partials.first_row + pairs // results.num_heads, pairs % results.num_heads
    out = weighted * normalizer(results, heads, peak, total)[:, None]
    pointers = records(results.out, rows, heads)[:, None] + columns[None, :]
    store_float(pointers, out, live[:, None] & (columns < value_dim)[None, :])
    store_statistics(results, rows, heads, peak, total, only_if(tl.program_id(1) == 0, live))


@triton.jit
def _load_lses(lses: Strided, part: tl.tensor, rows: tl.tensor, heads: tl.tensor, live: tl.tensor) -> tl.tensor:
    """-inf for a part that is empty."""
    lse = tl.load(records(lses, part, rows) + heads * lses.step, live, MINUS_INFINITY)
    return tl.where(lse < -MINUS_INFINITY, lse, MINUS_INFINITY)


@triton.jit
def _merge_kernel(
    outs: Strided,
    lses: Strided,
    sink: tl.tensor,
    has_sink: tl.tensor,
    out: Strided,
    out_lse: Strided,
    num_parts: tl.tensor,
    num_pairs: tl.tensor,
    num_heads: tl.tensor,
    dim: tl.tensor,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * _PAIRS + tl.arange(0, _PAIRS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    rows, heads, live = pairs // num_heads, pairs % num_heads, pairs < num_pairs
    # Differences are taken in natural log: a large lse would lose bits on its way to base 2.
    peak, total = tl.full((_PAIRS,), MINUS_INFINITY, tl.float32), tl.zeros((_PAIRS,), tl.float32)
    for part in span(0, num_parts):
        peak = tl.maximum(peak, _load_lses(lses, part, rows, heads, live))
    weighted = tl.zeros((_PAIRS, COLUMNS), tl.float32)
    for part in span(0, num_parts):
        lse = _load_lses(lses, part, rows, heads, live)
        pointers = (records(outs, part, rows) + heads * outs.step)[:, None] + columns
        factor = tl.exp(lse - finite_or_zero(peak))
        weighted += factor[:, None] * widen(tl.load(pointers, (lse > MINUS_INFINITY)[:, None] & (columns < dim), 0))
        total += factor
    sunk = tl.exp(tl.load(sink + heads, only_if(has_sink != 0, live), MINUS_INFINITY) - peak)
    merged = weighted * tl.where(total == 0, 0.0, 1 / (total + sunk))[:, None]
    tl.debug_barrier()  # `out` may be one of the parts
    store_float(records(out, rows, heads)[:, None] + columns, merged, live[:, None] & (columns < dim))
    tl.store(records(out_lse, rows, heads), peak + tl.log(total), only_if(tl.program_id(1) == 0, live))
