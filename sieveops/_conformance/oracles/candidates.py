"""What the oracles of `indexer_topk`'s steps share."""

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import INT32_MAX, saturated


def positions_of_columns(rows: int, width: int, within: Tensor | None, block_size: int, device: torch.device) -> Tensor:
    """int64 `[rows, width]`, with -1 for a position that is negative or past int32."""
    columns = torch.arange(width, device=device)
    if within is None:
        return columns.expand(rows, width)
    positions = saturated(within)[:, columns // block_size] * block_size + columns % block_size
    return positions.where((positions >= 0) & (positions <= INT32_MAX), -1)


def by_block(cells: Tensor, block_size: int, filler: float) -> Tensor:
    """`[T, N]` as `[T, blocks, at most block_size]`."""
    size = max(min(block_size, cells.shape[1]), 1)
    return torch.nn.functional.pad(cells, (0, -cells.shape[1] % size), value=filler).unflatten(1, (-1, size))
