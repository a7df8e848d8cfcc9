"""The kernels that `backward.py` describes. Scratch rows are padded to whole tiles, and written whole."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, span, store_float, widen
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, vectors_at
from sieveops.backends.triton.training.picks import (
    COLUMNS,
    KEYS,
    Picks,
    dots_with,
    load_heads,
    load_keys,
    picked,
    product,
)


class Forward(NamedTuple):
    """What the forward pass took and gave. Without a sink, `sink` is any fp32 tensor."""

    q: Any
    output: Any
    lse: Any
    sink: Any
    has_sink: Any
    scale: Any


@triton.jit
def _row_and_heads(program: tl.tensor, num_heads: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    blocks = ceil_div(num_heads, HEADS)
    return program // blocks, program % blocks * HEADS + tl.arange(0, HEADS)


@triton.jit
def _cells(scratch: Strided, row: tl.tensor, heads: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return vectors_at(scratch, row, heads)[:, None] + columns[None, :]


@triton.jit
def attention_kernel(
    picks: Picks,
    num_heads: tl.tensor,
    forward: Forward,
    grad_output: Strided,
    grad_lse: Strided,
    has_grad_lse: tl.tensor,
    grad_dots: Strided,
    weights: Strided,
    out_delta: Strided,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    row, heads = _row_and_heads(tl.program_id(0), num_heads, HEADS)
    exists = heads < num_heads
    delta = tl.zeros((HEADS,), tl.float32)
    for first in range(0, VALUE_DIM, COLUMNS):
        channels = first + tl.arange(0, COLUMNS)
        output = widen(load_heads(forward.output, row, heads, num_heads, channels, VALUE_DIM))
        delta += tl.sum(output * widen(load_heads(grad_output, row, heads, num_heads, channels, VALUE_DIM)), 1)
    tl.store(row_of(out_delta, row) + heads, delta, exists)

    lse = tl.load(row_of(forward.lse, row) + heads, exists, other=MINUS_INFINITY)
    sink = tl.load(forward.sink + heads, heads < num_heads * forward.has_sink, other=MINUS_INFINITY)
    through_lse = tl.load(row_of(grad_lse, row) + heads, heads < num_heads * has_grad_lse, other=0.0)
    beside_sink = 1.0 / (1.0 + tl.exp(sink - lse))
    for tile in span(0, ceil_div(picks.width, KEYS)):
        columns = tile * KEYS + tl.arange(0, KEYS)
        keys = picked(picks, row, columns)
        dots = dots_with(forward.q, row, heads, num_heads, picks, keys, DIM)
        grad_weights = dots_with(grad_output, row, heads, num_heads, picks, keys, VALUE_DIM)
        among_keys = tl.exp(dots * forward.scale - lse[:, None])
        weight = among_keys * beside_sink[:, None]
        grad = (weight * (grad_weights - delta[:, None]) + among_keys * through_lse[:, None]) * forward.scale
        valid = (lse != MINUS_INFINITY)[:, None] & (keys >= 0)[None, :]
        store_float(_cells(grad_dots, row, heads, columns), tl.where(valid, grad, 0.0), exists[:, None])
        store_float(_cells(weights, row, heads, columns), tl.where(valid, weight, 0.0), exists[:, None])


@triton.jit
def indexer_kernel(
    picks: Picks,
    num_heads: tl.tensor,
    q: Strided,
    weights: Strided,
    grad_scores: Strided,
    grad_dots: Strided,
    grad_weights: Strided,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    row, heads = _row_and_heads(tl.program_id(0), num_heads, HEADS)
    exists = heads < num_heads
    weight = tl.load(row_of(weights, row) + heads, exists, other=0.0)
    total = tl.zeros((HEADS,), tl.float32)
    for tile in span(0, ceil_div(picks.width, KEYS)):
        columns = tile * KEYS + tl.arange(0, KEYS)
        keys = picked(picks, row, columns)
        dots = dots_with(q, row, heads, num_heads, picks, keys, DIM)
        passed = tl.where(dots > 0, tl.load(row_of(grad_scores, row) + columns, keys >= 0, other=0.0)[None, :], 0.0)
        total += tl.sum(passed * dots, 1)
        store_float(_cells(grad_dots, row, heads, columns), passed * weight[:, None], exists[:, None])
    tl.store(row_of(grad_weights, row) + heads, total, exists)


@triton.jit
def query_gradient_kernel(
    picks: Picks, num_heads: tl.tensor, grad_dots: Strided, grad_q: Strided, DIM: tl.constexpr, HEADS: tl.constexpr
) -> None:
    """A program takes a block of one row's heads, and a block of their channels."""
    BLOCKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    row, heads = _row_and_heads(tl.program_id(0) // BLOCKS, num_heads, HEADS)
    channels, exists = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS), (heads < num_heads)[:, None]
    total = tl.zeros((HEADS, COLUMNS), tl.float32)
    for tile in span(0, ceil_div(picks.width, KEYS)):
        columns = tile * KEYS + tl.arange(0, KEYS)
        grads = tl.load(_cells(grad_dots, row, heads, columns), exists, other=0.0)
        total = product(grads, load_keys(picks, picked(picks, row, columns), channels, DIM), total)
    store_float(_cells(grad_q, row, heads, channels), total, exists & (channels < DIM)[None, :])


@triton.jit
def _over_heads(
    factors: Strided,
    vectors: Strided,
    row: tl.tensor,
    num_heads: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    total: tl.tensor,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Adds `sum_h factors[h, column] * vectors[h, channel]`."""
    for block in span(0, ceil_div(num_heads, HEADS)):
        heads = block * HEADS + tl.arange(0, HEADS)
        tile = tl.load(_cells(factors, row, heads, columns), (heads < num_heads)[:, None], other=0.0)
        total = product(tl.trans(tile), load_heads(vectors, row, heads, num_heads, channels, DIM), total)
    return total


@triton.jit
def key_gradient_kernel(
    picks: Picks,
    num_heads: tl.tensor,
    grad_dots: Strided,
    q: Strided,
    weights: Strided,
    grad_output: Strided,
    target: Strided,
    by_pick: tl.tensor,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """A program takes a tile of one row's picks. It adds to their keys' rows of `target`, or writes them `by_pick`."""
    tiles = ceil_div(picks.width, KEYS)
    row, columns = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    keys = picked(picks, row, columns)
    for first in range(0, DIM, COLUMNS):
        channels = first + tl.arange(0, COLUMNS)
        total = tl.zeros((KEYS, COLUMNS), tl.float32)
        total = _over_heads(grad_dots, q, row, num_heads, columns, channels, total, DIM, HEADS)
        if first < VALUE_DIM:
            total = _over_heads(weights, grad_output, row, num_heads, columns, channels, total, VALUE_DIM, HEADS)
        inside, valid = (channels < DIM)[None, :], (keys >= 0)[:, None]
        if by_pick != 0:
            cells = row_of(target, row * picks.width + columns)[:, None] + channels[None, :]
            tl.store(cells, tl.where(valid, total, 0.0), inside & (columns < picks.width)[:, None])
        else:
            tl.atomic_add(row_of(target, keys)[:, None] + channels[None, :], total, inside & valid, sem="relaxed")
