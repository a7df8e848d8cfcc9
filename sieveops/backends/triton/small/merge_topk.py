"""`merge_topk`: one program a row selects the winners, and a second kernel puts them in position order.

Candidates come in any order, so a key holds the score and then the position. A winner's place is the number of
winners at lower positions: k^2 comparisons, which spread over many programs and suit any k.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sieveops._data.chunks import runs_within
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES
from sieveops.backends.triton.lib.language import INTERPRETED, ceil_div, span
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.selection import ABSENT, UNRANKED, find_threshold, key_of, tile_indices, write_winners
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided
from sieveops.dispatch import MergeTopkCall

_PLACED = tl.constexpr(1024 if INTERPRETED else 128)
_COMPARED = tl.constexpr(1024 if INTERPRETED else 32)
_NOTHING = tl.constexpr((-1 << 32) | 0xFF800000)  # a label is the position, then the score's bits: -1 and -inf


class _Candidates(NamedTuple):
    positions: Any
    scores: Any
    row: Any
    width: Any
    size: Any


def merge_topk(call: MergeTopkCall, device: Device) -> None:
    parts, num_rows, width = call.positions.shape
    k, warps = call.k, device.chip.topk_warps
    for rows in runs_within(num_rows, DEFAULT_SCRATCH_BYTES, 8 * k):
        count = rows.stop - rows.start
        labels = call.out.new_empty((count, k), dtype=torch.int64)
        candidates = (strided(call.positions[:, rows]), strided(call.scores[:, rows]), max(width, 1), parts * width)
        device.run(Launch(_select_kernel, (count,), (*candidates, k, labels), (warps,), warps))
        results = (strided(call.out[rows]), strided(call.out_scores[rows]))
        device.run(Launch(_order_kernel, (count * triton.cdiv(k, _PLACED.value),), (labels, k, *results)))


@triton.jit
def _load_candidates(source: _Candidates, first: tl.tensor, indices: tl.tensor) -> tl.tuple:
    indices = first + indices
    parts, columns, inside = (indices // source.width).to(tl.int64), indices % source.width, indices < source.size
    positions = source.positions.base + source.row * source.positions.inner + parts * source.positions.outer
    scores = source.scores.base + source.row * source.scores.inner + parts * source.scores.outer
    position = tl.load(positions + columns, inside, other=-1)
    bits = tl.load(scores + columns, inside, other=0).to(tl.int32, bitcast=True)
    key = tl.where(position >= 0, key_of(bits, ABSENT), ABSENT)
    return _pair(key, 0x7FFFFFFF - position), _pair(position, bits)


@triton.jit
def _pair(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)


@triton.jit
def _select_kernel(
    positions: Strided,
    scores: Strided,
    width: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    labels: tl.tensor,
    WARPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source, indices = _Candidates(positions, scores, row, width, size), tile_indices(WARPS)
    keys, lowest = _load_candidates(source, 0, indices)[0], tl.full((), UNRANKED << 32, tl.int64)
    threshold, _, ties = find_threshold(keys, source, size, indices, lowest, k, 0, _load_candidates)
    count = write_winners(source, size, indices, threshold, ties, labels + row * k, k, _load_candidates, WARPS)
    STEP: tl.constexpr = 128 * WARPS
    for block in span(count // STEP, ceil_div(k, STEP)):
        columns = block * STEP + tl.arange(0, STEP)
        tl.store(labels + row * k + columns, _NOTHING, (columns >= count) & (columns < k))


@triton.jit
def _ordinals(labels: tl.tensor, columns: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Distinct numbers in the order of the labels' positions, with -1 last."""
    return _pair((tl.load(labels + columns, columns < k, other=_NOTHING) >> 32).to(tl.int32), columns).to(tl.uint64)


@triton.jit
def _order_kernel(labels: tl.tensor, k: tl.tensor, out: Strided, out_scores: Strided) -> None:
    row, block = tl.program_id(0) // ceil_div(k, _PLACED), tl.program_id(0) % ceil_div(k, _PLACED)
    labels += row.to(tl.int64) * k
    columns = block * _PLACED + tl.arange(0, _PLACED)
    ours = _ordinals(labels, columns, k)
    earlier = tl.zeros((_PLACED, _COMPARED), tl.int32)
    for step in span(0, ceil_div(k, _COMPARED)):
        theirs = _ordinals(labels, step * _COMPARED + tl.arange(0, _COMPARED), k)
        earlier += (theirs[None, :] < ours[:, None]).to(tl.int32)
    places = tl.sum(earlier, 1)
    label = tl.load(labels + columns, columns < k)
    tl.store(row_of(out, row) + places, (label >> 32).to(tl.int32), columns < k)
    tl.store(row_of(out_scores, row) + places, label.to(tl.int32).to(tl.float32, bitcast=True), columns < k)
