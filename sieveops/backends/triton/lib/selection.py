"""Exact selection by one program: search for the k-th largest key, then write the winners in order.

Both steps walk a list in tiles through `LOAD(source, first, indices)`, which gives the keys of entries
`first + indices` and the labels to write. The first tile's keys stay in registers, so a list of one tile is read
once. The search takes integer keys.
"""

import triton
import triton.language as tl

from sieveops.backends.triton.lib.language import ceil_div, span

TILE = tl.constexpr(8192)
ABSENT = tl.constexpr(-(2**31))  # the key of what is never chosen
UNRANKED = tl.constexpr(1 - 2**31)  # the key of what is chosen only if all that is present fits
_LANES = tl.constexpr(32)
_ADJACENT = tl.constexpr(4)
_NEAR_OCTAVES = tl.constexpr(4)  # under the largest score: the first try, as the k-th seldom lies lower
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def tile_indices(WARPS: tl.constexpr, SIZE: tl.constexpr = TILE) -> tl.tensor:
    """A tile's indices, ordered as `[steps, adjacent, warps, lanes]`.

    Each warp gets one run and each lane a few adjacent indices, so a scan crosses warps once and lanes seldom.
    """
    cells = tl.arange(0, SIZE)
    lane, warp, register = cells % _LANES, cells // _LANES % WARPS, cells // (_LANES * WARPS)
    return warp * (SIZE // WARPS) + (register // _ADJACENT * _LANES + lane) * _ADJACENT + register % _ADJACENT


@triton.jit
def key_of(bits: tl.tensor, worthless: tl.tensor) -> tl.tensor:
    """Integers in the order of these fp32 scores. Both zeros are 0, and NaN and -inf are `worthless`."""
    magnitude = bits & 0x7FFFFFFF
    key = tl.where(bits < 0, -magnitude, magnitude)
    return tl.where((key > -_INFINITY_BITS) & (key <= _INFINITY_BITS), key, worthless)


@triton.jit
def score_of(key: tl.tensor) -> tl.tensor:
    """Undoes `key_of`, with -inf for the worthless."""
    key = tl.maximum(key, -_INFINITY_BITS)
    return tl.where(key < 0, -key | ABSENT, key).to(tl.float32, bitcast=True)


@triton.jit
def _count_from(
    lowest: tl.tensor, keys: tl.tensor, source: tl.tuple, size: tl.tensor, indices: tl.tensor, LOAD: tl.constexpr
) -> tl.tensor:
    counts = (keys >= lowest).to(tl.int32)
    for tile in span(1, ceil_div(size, indices.shape[0])):
        counts += (LOAD(source, tile * indices.shape[0], indices)[0] >= lowest).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _largest_to(
    highest: tl.tensor, keys: tl.tensor, source: tl.tuple, size: tl.tensor, indices: tl.tensor, LOAD: tl.constexpr
) -> tl.tensor:
    LEAST: tl.constexpr = keys.dtype.get_int_min_value()
    largest = tl.where(keys <= highest, keys, LEAST)
    for tile in span(1, ceil_div(size, indices.shape[0])):
        later = LOAD(source, tile * indices.shape[0], indices)[0]
        largest = tl.maximum(largest, tl.where(later <= highest, later, LEAST))
    return tl.max(largest)


@triton.jit
def _rough_log(count: tl.tensor) -> tl.tensor:
    """A float's bits are nearly linear in its logarithm."""
    return tl.maximum(count.to(tl.float32), 0.5).to(tl.int32, bitcast=True)


@triton.jit
def _interpolate(
    lowest: tl.tensor, highest: tl.tensor, reached: tl.tensor, above: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Where k keys would be left, if their number fell off exponentially. It aims high until a try has overshot."""
    counted = _rough_log(reached)
    fraction = (counted - _rough_log(k)).to(tl.float32) / (counted - _rough_log(above)).to(tl.float32)
    fraction = tl.minimum(tl.maximum(tl.where(above == 0, 3 * fraction, fraction), 0.0), 0.75)
    return lowest + 1 + (fraction * (highest - lowest).to(tl.float32)).to(lowest.dtype)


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
    NEAR: tl.constexpr = _NEAR_OCTAVES << keys.dtype.primitive_bitwidth - 9
    highest = _largest_to(tl.full((), keys.dtype.get_int_max_value(), keys.dtype), keys, source, size, indices, LOAD)
    reached = _count_from(lowest, keys, source, size, indices, LOAD)
    above, futile, misses = tl.zeros_like(reached), 0, 0
    while (lowest < highest) & (reached - slack > k):
        middle = (lowest >> 1) + (highest >> 1) + ((lowest | highest) & 1)
        is_near = highest - middle <= tl.where(slack == 0, NEAR // 2, -1)  # with slack, bisection is as quick
        middle = tl.where((above == 0) & (highest - middle > NEAR), highest - NEAR, middle)
        if is_near & (misses == 0):
            middle = _interpolate(lowest, highest, reached, above, k)
        # Tries that rule no key out suggest ties, which bisection would narrow down bit by bit.
        if futile == 2:
            highest = _largest_to(highest, keys, source, size, indices, LOAD)
            middle = highest
        count = _count_from(middle, keys, source, size, indices, LOAD)
        futile = tl.where((count == reached) | (count == above), futile + 1, 0)
        # A guess that does not halve the error is followed by a bisection, which bounds the number of tries.
        is_poor = tl.abs(count - k) > tl.minimum(reached - k, k - above) // 2
        misses = tl.where(is_near & is_poor, 1 - misses, 0)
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
    SIZE: tl.constexpr = indices.shape[0]
    above, tied = 0, 0
    for tile in span(0, ceil_div(size, SIZE)):
        keys, labels = LOAD(source, tile * SIZE, indices)
        # One scan counts both kinds, in the halves of a word.
        marks = tl.where(keys > threshold, 1, tl.where(keys == threshold, 1 << 16, 0))
        grid = marks.reshape(SIZE // (_ADJACENT * WARPS * _LANES), _ADJACENT, WARPS, _LANES)
        by_lane = tl.sum(grid, 1, keep_dims=True)
        by_step = tl.sum(by_lane, 3, keep_dims=True)
        by_warp = tl.sum(by_step, 0, keep_dims=True)
        earlier = tl.cumsum(by_step, 0) - by_step + (tl.cumsum(by_warp, 2) - by_warp)
        before = (tl.cumsum(grid, 1) + (tl.cumsum(by_lane, 3) - by_lane + earlier)).reshape(SIZE) - marks
        tie_ranks = tied + (before >> 16)
        places = above + (before & 0xFFFF) + tl.minimum(tie_ranks, ties)
        wins = (keys > threshold) | ((keys == threshold) & (tie_ranks < ties))
        tl.store(out + places, labels, wins & (places < capacity))
        marked = tl.sum(marks)
        above, tied = above + (marked & 0xFFFF), tied + (marked >> 16)
    return above + tl.minimum(tied, ties)
