"""Rows of plain keys that queries pick, and the products of the two, in tiles that fit every chip."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sieveops.backends.triton.lib.language import dot
from sieveops.backends.triton.lib.tensor_view import Aligned, Strided, aligned, is_aligned, row_of, strided, vectors_at

KEYS = tl.constexpr(64)
COLUMNS = tl.constexpr(64)
_VECTOR = 8  # elements that may be loaded at once


class Picks(NamedTuple):
    """`keys` is `[S, 1, D]`. Without counts, `counts` is any int32 tensor."""

    keys: Any
    indices: Any
    counts: Any
    has_counts: Any
    num_keys: Any
    width: Any


def head_block(heads: int) -> int:
    return 16 if heads <= 16 else 32 if heads <= 32 else 64


def vectors(tensor: Tensor) -> Aligned | Strided:
    """A 3-D tensor, marked as aligned if it is."""
    return aligned(tensor) if tensor.shape[2] % _VECTOR == 0 and is_aligned(tensor) else strided(tensor)


def view_picks(keys: Tensor, indices: Tensor, counts: Tensor | None = None) -> Picks:
    limits = indices if counts is None else counts
    return Picks(vectors(keys[:, None]), strided(indices), limits, int(counts is not None), len(keys), indices.shape[1])


def stages_for(dtype: torch.dtype) -> int:
    return 1 if dtype == torch.float32 else 3


@triton.jit
def picked(picks: Picks, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The keys that a row names in these columns, and -1 for those that are ignored."""
    count = tl.load(picks.counts + row, picks.has_counts != 0, other=picks.width)
    keys = tl.load(row_of(picks.indices, row) + columns, columns < tl.minimum(count, picks.width), other=-1)
    return tl.where((keys >= 0) & (keys < picks.num_keys), keys, -1)


@triton.jit
def load_keys(picks: Picks, keys: tl.tensor, channels: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    pointers = row_of(picks.keys, keys)[:, None] + channels[None, :]
    return tl.load(pointers, (keys >= 0)[:, None] & (channels < DIM)[None, :], other=0.0)


@triton.jit
def load_heads(
    tensor: Strided, row: tl.tensor, heads: tl.tensor, num_heads: tl.tensor, channels: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    pointers = vectors_at(tensor, row, heads)[:, None] + channels[None, :]
    return tl.load(pointers, (heads < num_heads)[:, None] & (channels < DIM)[None, :], other=0.0)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return dot(a, b, total, "ieee")


@triton.jit
def dots_with(
    tensor: Strided,
    row: tl.tensor,
    heads: tl.tensor,
    num_heads: tl.tensor,
    picks: Picks,
    keys: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """`[heads, keys]`, over the first DIM channels."""
    dots = tl.zeros((heads.shape[0], KEYS), tl.float32)
    for first in range(0, DIM, COLUMNS):
        channels = first + tl.arange(0, COLUMNS)
        tile = load_keys(picks, keys, channels, DIM)
        dots = product(load_heads(tensor, row, heads, num_heads, channels, DIM), tl.trans(tile), dots)
    return dots
