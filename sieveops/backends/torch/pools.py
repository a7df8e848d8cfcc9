"""`pool` and `expand_blocks`."""

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._data.ordering import marked_columns
from sieveops.backends.torch import limits
from sieveops.backends.torch.attention import zero_if_empty
from sieveops.backends.torch.indices import BYTES_PER_INDEX
from sieveops.dispatch import ExpandBlocksCall, PoolCall

_BYTES_PER_ITEM = 24


def pool(call: PoolCall) -> None:
    (tokens, dim), (groups, width) = call.values.shape, call.indices.shape
    if tokens == 0 or width == 0:
        call.out.zero_()
        return
    for rows in runs(groups, limits.fitting(width * dim * _BYTES_PER_ITEM, call.device)):
        indices = call.indices[rows]
        present = (indices >= 0) & (indices < tokens)
        indices = torch.where(present, indices, 0)
        values = _items(call.values, indices)
        logits = torch.zeros_like(values) if call.gates is None else _items(call.gates, indices)
        if call.bias is not None:
            logits += call.bias
        logits.masked_fill_(~present[..., None], -torch.inf)
        shares = (logits - zero_if_empty(logits.amax(1, keepdim=True))).exp_()
        weighted = values.mul_(shares).masked_fill_(logits == -torch.inf, 0).sum(1)
        call.out[rows] = weighted / shares.sum(1).clamp_(min=1)  # the largest share is 1, unless there is none


def _items(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.index_select(0, indices.flatten()).float().unflatten(0, indices.shape)


def expand_blocks(call: ExpandBlocksCall) -> None:
    (num_rows, width), size = call.out.shape, call.block_size
    offsets = torch.arange(size, dtype=torch.int32, device=call.device)
    for rows in runs(num_rows, limits.fitting((width + 1) * BYTES_PER_INDEX, call.device)):
        blocks, lengths = call.blocks[rows], call.lengths[rows, None].clamp(min=0)
        unfinished = lengths // size
        if call.tail:
            is_listed = (blocks == unfinished).any(1, keepdim=True)
            blocks = torch.cat((blocks, torch.where(is_listed, -1, unfinished)), 1)
        begun = (blocks >= 0) & (blocks <= unfinished)
        firsts = torch.where(begun, blocks, 0) * size
        kept = offsets < torch.where(begun, lengths - firsts, 0)[..., None]
        columns, present = marked_columns(kept.flatten(1), width)
        call.out[rows] = torch.where(present, (firsts[..., None] + offsets).flatten(1).gather(1, columns), -1)
