"""Which position each column of a row's logits scores: its own number, or one inside the blocks listed as `within`."""

from typing import Protocol

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.cache import PagedCache, check_cache
from sieveops._data.tensors import as_int32


class Candidates(Protocol):
    """What the steps that follow the scoring in `indexer_topk` share. Nothing is read from the cache."""

    logits: Tensor
    batch: Batch
    cache: PagedCache
    within: Tensor | None
    block_size: int


def check_blocks(name: str, blocks: Tensor, block_size: int, rows: int, device: torch.device) -> int:
    """Returns the number of columns that the blocks take."""
    _, count = check.tensor(name, blocks, "Tn", check.INDICES, device)
    check.shaped(name, blocks, (rows, count), check.INDICES, device)
    return check.integer(f"block_size times the width of {name}", count * block_size, 0)


def check_candidates(call: Candidates) -> int:
    """Returns the number of rows."""
    rows, width = check.tensor("logits", call.logits, "TN", (torch.float32,))
    device = call.logits.device
    check_batch("batch", call.batch, rows, device)
    check_cache("cache", call.cache, device)
    call.block_size = check.integer("block_size", call.block_size, 1)
    if call.within is not None and check_blocks("within", call.within, call.block_size, rows, device) != width:
        raise ValueError(f"logits must have a column for each position of within, got {width} columns")
    return rows


def normalize_candidates(call: Candidates) -> None:
    call.batch = call.batch._normalized()
    if call.within is not None:
        call.within = as_int32(call.within)


def block_positions(blocks: Tensor, block_size: int) -> Tensor:
    """The positions of int32 `blocks [T, n]` as `[T, n * block_size]`. One that is negative or past int32 is -1."""
    offsets = torch.arange(block_size, dtype=torch.int32, device=blocks.device)
    is_real = (blocks >= 0) & (blocks <= check.INT32_MAX // block_size)
    firsts = (torch.where(is_real, blocks, 0) * block_size)[..., None]
    return torch.where(is_real[..., None] & (offsets <= check.INT32_MAX - firsts), firsts + offsets, -1).flatten(1)
