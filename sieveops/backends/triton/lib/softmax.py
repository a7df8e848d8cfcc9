"""The online softmax.

Scores are kept in base 2. A softmax over some keys is their `row_max`, the `row_sum` of `2^(score - row_max)`, and the
values' sum under those weights.
"""

import triton
import triton.language as tl

from sieveops.backends.triton.lib.language import MINUS_INFINITY

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """A maximum to subtract: -inf would turn the weights of an empty row into NaN."""
    return tl.where(row_max == MINUS_INFINITY, 0.0, row_max)


@triton.jit
def advance(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tuple:
    """Takes in a tile of scores. Returns their weights, the factor for the earlier sum, and the new maximum and sum.

    A `row_sum` as large as the tile is kept key by key, and left to the caller to add up.
    """
    new_max = tl.maximum(row_max, tl.max(scores, KEY_AXIS))
    origin = finite_or_zero(new_max)
    weights, decay = tl.exp2(scores - tl.expand_dims(origin, KEY_AXIS)), tl.exp2(row_max - origin)
    if len(row_sum.shape) == 2:
        row_sum = row_sum * tl.expand_dims(decay, KEY_AXIS) + weights
    else:
        row_sum = row_sum * decay + tl.sum(weights, KEY_AXIS)
    return weights, decay, new_max, row_sum
