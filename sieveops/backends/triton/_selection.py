"""Exact selection by one program: bisect for the k-th largest key, then write the winners in order.

Both steps walk a list in tiles through `LOAD(source, indices)`, which gives integer keys and the labels to write. The
first tile's keys stay in registers, so a list of one tile is read once.
"""

import triton
import triton.language as tl

from sieveops.backends.triton._language import blocks, span

TILE = tl.constexpr(8192)
ABSENT = tl.constexpr(-(2**31))  # the key of what is never chosen
UNRANKED = tl.constexpr(1 - 2**31)  # the key of what is chosen only if all that is present fits
_LANES = tl.constexpr(32)
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def tile_indices(WARPS: tl.constexpr) -> tl.tensor:
    """A tile's indices, ordered as `[steps, warps, lanes]`. Each warp gets one run, so a scan crosses warps once."""
    cells = tl.arange(0, TILE)
    return cells // _LANES % WARPS * (TILE // WARPS) + cells // (_LANES * WARPS) * _LANES + cells % _LANES


@triton.jit
def key_of(bits: tl.tensor, worthless: tl.tensor) -> tl.tensor:
    """Integers in the order of these fp32 scores. Both zeros are 0, and NaN and -inf are `worthless`."""
    magnitude = bits & 0x7FFFFFFF
    key = tl.where(bits < 0, -magnitude, magnitude)
    return tl.where((key > -_INFINITY_BITS) & (key <= _INFINITY_BITS), key, worthless)


@triton.jit
def _count_from(
    lowest: tl.tensor, keys: tl.tensor, source: tl.tuple, size: tl.tensor, indices: tl.tensor, LOAD: tl.constexpr
) -> tl.tensor:
    counts = (keys >= lowest).to(tl.int32)
    for tile in span(1, blocks(size, TILE)):
        counts += (LOAD(source, tile * TILE + indices)[0] >= lowest).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def find_threshold(
    keys: tl.tensor,
    source: tl.tuple,
    size: tl.tensor,
    indices: tl.tensor,
    lowest: tl.tensor,
    k: tl.tensor,
    slack: tl.tensor,
    LOAD: tl.constexpr,
) -> tl.tuple:
    """Raises `lowest` while at least k keys reach it, until at most `k + slack` do or it is the k-th largest.

    `keys` is the first tile. Returns the threshold, how many keys reach it, and how many of its ties make up k.
    """
    largest = keys
    for tile in span(1, blocks(size, TILE)):
        largest = tl.maximum(largest, LOAD(source, tile * TILE + indices)[0])
    highest = tl.max(largest)
    reached = _count_from(lowest, keys, source, size, indices, LOAD)
    above = 0
    while (lowest < highest) & (reached - slack > k):
        middle = (lowest >> 1) + (highest >> 1) + ((lowest | highest) & 1)
        count = _count_from(middle, keys, source, size, indices, LOAD)
        enough = count >= k
        lowest, reached = tl.where(enough, middle, lowest), tl.where(enough, count, reached)
        highest, above = tl.where(enough, highest, middle - 1), tl.where(enough, above, count)
    return lowest, reached, k - above


@triton.jit
def write_winners(
    source: tl.tuple,
    size: tl.tensor,
    indices: tl.tensor,
    threshold: tl.tensor,
    ties: tl.tensor,
    out: tl.tensor,
    capacity: tl.tensor,
    LOAD: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """Lists the labels of keys above the threshold and of its first `ties` ties. Returns how many there are."""
    above, tied = 0, 0
    for tile in span(0, blocks(size, TILE)):
        keys, labels = LOAD(source, tile * TILE + indices)
        # One scan counts both kinds, in the halves of a word.
        marks = tl.where(keys > threshold, 1, tl.where(keys == threshold, 1 << 16, 0))
        grid = marks.reshape(TILE // (WARPS * _LANES), WARPS, _LANES)
        by_step = tl.sum(grid, 2, keep_dims=True)
        by_warp = tl.sum(by_step, 0, keep_dims=True)
        earlier = tl.cumsum(by_step, 0) - by_step + (tl.cumsum(by_warp, 1) - by_warp)
        before = (tl.cumsum(grid, 2) + earlier).reshape(TILE) - marks
        tie_ranks = tied + (before >> 16)
        places = above + (before & 0xFFFF) + tl.minimum(tie_ranks, ties)
        wins = (keys > threshold) | ((keys == threshold) & (tie_ranks < ties))
        tl.store(out + places, labels, wins & (places < capacity))
        marked = tl.sum(marks)
        above, tied = above + (marked & 0xFFFF), tied + (marked >> 16)
    return above + tl.minimum(tied, ties)
