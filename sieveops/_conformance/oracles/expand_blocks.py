"""The oracle of `expand_blocks`."""

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import reachable, saturated


def expand_blocks(blocks: Tensor, block_size: int, lengths: Tensor, *, tail: bool = False) -> Tensor:
    blocks, lengths = map(saturated, reachable(blocks, lengths))
    lengths, width = lengths[:, None], blocks.shape[1] * block_size
    if tail:
        unfinished = lengths // block_size
        blocks = torch.cat([blocks, unfinished.where(~(blocks == unfinished).any(1, keepdim=True), -1)], 1)
        width += block_size - 1
    positions = (blocks[..., None] * block_size + torch.arange(block_size, device=blocks.device)).flatten(1)
    kept = (positions >= 0) & (positions < lengths)
    return positions.where(kept, -1).gather(1, (~kept).byte().argsort(dim=1, stable=True))[:, :width].int()
