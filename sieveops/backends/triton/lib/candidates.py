"""Which position each column of a row's logits scores: its own number, or one inside the row's listed blocks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.checks import INT32_MAX
from sieveops.backends.triton.lib.language import only_if
from sieveops.backends.triton.lib.tensor_view import row_of, strided

_LAST_POSITION = tl.constexpr(INT32_MAX)


class BlockList(NamedTuple):
    """Unless it `is_given`, every block is listed in order, and `blocks` is a stand-in."""

    blocks: Any
    is_given: Any
    block_size: Any


def view_blocks(blocks: Tensor | None, block_size: int, batch: Batch) -> BlockList:
    return BlockList(strided(batch.lengths if blocks is None else blocks), int(blocks is not None), block_size)


@triton.jit
def first_positions(listed: BlockList, row: tl.tensor, numbers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Where the blocks at these places in the row's list begin, in int64. It is negative for no block."""
    blocks = tl.load(row_of(listed.blocks, row) + numbers, only_if(listed.is_given != 0, mask), other=-1)
    return tl.where(only_if(listed.is_given == 0, mask), numbers, blocks).to(tl.int64) * listed.block_size


@triton.jit
def positions_of(listed: BlockList, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """-1 where masked, where no block is listed, and past int32."""
    numbers = columns // listed.block_size
    positions = first_positions(listed, row, numbers, mask) + (columns - numbers * listed.block_size)
    return tl.where(mask & (positions >= 0) & (positions <= _LAST_POSITION), positions, -1).to(tl.int32)
