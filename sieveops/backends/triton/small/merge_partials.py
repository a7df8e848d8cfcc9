"""`merge_partials`: a program takes a block of columns of a few (row, head) pairs. Memory bounds it."""

import torch
import triton
import triton.language as tl

from sieveops.backends.triton.lib.language import INTERPRETED, MINUS_INFINITY, only_if, span, store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch, Long
from sieveops.backends.triton.lib.softmax import finite_or_zero
from sieveops.backends.triton.lib.tensor_view import Strided, strided, vectors_at
from sieveops.dispatch import MergePartialsCall

_PAIRS = tl.constexpr(64 if INTERPRETED else 1)
_COLUMNS = tl.constexpr(512)


def merge_partials(call: MergePartialsCall, device: Device) -> None:
    parts, rows, heads, dim = call.outs.shape
    sink = call.out_lse.new_empty(0, dtype=torch.float32) if call.sink is None else call.sink
    sources = (strided(call.outs), strided(call.lses), sink, int(call.sink is not None))
    arguments = (*sources, strided(call.out), strided(call.out_lse), parts, Long(rows * heads), heads, dim)
    grid = (triton.cdiv(rows * heads, _PAIRS.value), triton.cdiv(dim, _COLUMNS.value))
    device.run(Launch(_merge_kernel, grid, arguments))


@triton.jit
def _load_lses(lses: Strided, part: tl.tensor, rows: tl.tensor, heads: tl.tensor, live: tl.tensor) -> tl.tensor:
    """-inf for a part that is empty."""
    lse = tl.load(vectors_at(lses, part, rows) + heads * lses.step, live, MINUS_INFINITY)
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
    columns = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    rows, heads, live = pairs // num_heads, pairs % num_heads, pairs < num_pairs
    # Differences are taken in natural log: a large lse would lose bits on its way to base 2.
    row_max, row_sum = tl.full((_PAIRS,), MINUS_INFINITY, tl.float32), tl.zeros((_PAIRS,), tl.float32)
    for part in span(0, num_parts):
        row_max = tl.maximum(row_max, _load_lses(lses, part, rows, heads, live))
    weighted = tl.zeros((_PAIRS, _COLUMNS), tl.float32)
    for part in span(0, num_parts):
        lse = _load_lses(lses, part, rows, heads, live)
        pointers = (vectors_at(outs, part, rows) + heads * outs.step)[:, None] + columns
        factor = tl.exp(lse - finite_or_zero(row_max))
        weighted += factor[:, None] * widen(tl.load(pointers, (lse > MINUS_INFINITY)[:, None] & (columns < dim), 0))
        row_sum += factor
    sunk = tl.exp(tl.load(sink + heads, only_if(has_sink != 0, live), MINUS_INFINITY) - row_max)
    merged = weighted * tl.where(row_sum == 0, 0.0, 1 / (row_sum + sunk))[:, None]
    tl.debug_barrier()  # `out` may be one of the parts
    store_float(vectors_at(out, rows, heads)[:, None] + columns, merged, live[:, None] & (columns < dim))
    tl.store(vectors_at(out_lse, rows, heads), row_max + tl.log(row_sum), only_if(tl.program_id(1) == 0, live))
