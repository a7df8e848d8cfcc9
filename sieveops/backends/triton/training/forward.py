"""`indexer_scores` and `attention_target`: a program sums over the heads of one row, for a tile of its picks."""

import triton
import triton.language as tl
from torch import Tensor

from sieveops._ops.attention_target import AttentionTargetCall
from sieveops._ops.indexer_scores import IndexerScoresCall
from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, span
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided
from sieveops.backends.triton.training.picks import (
    KEYS,
    Picks,
    dots_with,
    head_block,
    picked,
    stages_for,
    vectors,
    view_picks,
)


def indexer_scores(call: IndexerScoresCall, device: Device) -> None:
    device.run(_launch(call.q, view_picks(call.keys, call.indices), call.weights, 1.0, call.out, is_target=False))


def attention_target(call: AttentionTargetCall, device: Device) -> None:
    device.run(_launch(call.q, view_picks(call.kv, call.indices), call.lse, call.scale, call.out, is_target=True))


def _launch(q: Tensor, picks: Picks, by_head: Tensor, scale: float, out: Tensor, *, is_target: bool) -> Launch:
    rows, heads, dim = q.shape
    arguments = (vectors(q), heads, picks, strided(by_head), scale, strided(out))
    grid = (rows * triton.cdiv(picks.width, KEYS.value),)
    return Launch(_sum_heads_kernel, grid, arguments, (dim, head_block(heads), is_target), stages=stages_for(q.dtype))


@triton.jit
def _sum_heads_kernel(
    q: Strided,
    num_heads: tl.tensor,
    picks: Picks,
    by_head: Strided,
    scale: tl.tensor,
    out: Strided,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    IS_TARGET: tl.constexpr,
) -> None:
    """`by_head` is the lse of a target, and the weights of scores."""
    tiles = ceil_div(picks.width, KEYS)
    row, columns = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    keys = picked(picks, row, columns)
    total = tl.zeros((KEYS,), tl.float32)
    for block in span(0, ceil_div(num_heads, HEADS)):
        heads = block * HEADS + tl.arange(0, HEADS)
        dots = dots_with(q, row, heads, num_heads, picks, keys, DIM)
        given = tl.load(row_of(by_head, row) + heads, heads < num_heads, other=MINUS_INFINITY)[:, None]
        if IS_TARGET:
            terms = tl.where(given != MINUS_INFINITY, tl.exp(dots * scale - given), 0.0)
        else:
            terms = tl.where((heads < num_heads)[:, None], tl.where(dots < 0, 0.0, dots) * given, 0.0)
        total += tl.sum(terms, 0)
    tl.store(
        row_of(out, row) + columns,
        tl.where(keys >= 0, total, 0.0 if IS_TARGET else MINUS_INFINITY),
        columns < picks.width,
    )
