"""The oracle of `mark_logits`."""

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.candidates import by_block, positions_of_columns
from sieveops._conformance.oracles.common import Sight
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache


def mark_logits(
    logits: Tensor,
    batch: Batch,
    cache: PagedCache,
    within: Tensor | None,
    block_size: int,
    keep_first: int,
    keep_last: int,
    keep_from: Tensor | None,
    scores_blocks: bool,
) -> tuple[Tensor, Tensor]:
    """Changes `logits` in place. Returns the counts, and the blocks' scores with -inf where they are unspecified."""
    (rows, width), device = logits.shape, logits.device
    sight, positions = Sight(batch, cache, rows), positions_of_columns(rows, width, within, block_size, device)
    lengths, seen = sight.lengths[:, None], sight.slots(torch.arange(rows, device=device), positions) >= 0
    tail = lengths - keep_last if keep_from is None else keep_from[:, None]
    logits[seen & ((positions < keep_first) | (positions >= tail))] = inf
    scores = logits.where((positions >= 0) & (positions < lengths) & ~logits.isnan(), -inf)
    scores[(positions >= 0) & (positions == lengths - 1)] = inf
    counts = sight.lengths.clamp(0 if within is None else width, width)
    return torch.stack([counts, -(-counts // block_size)]).int(), by_block(scores, block_size, -inf).amax(2)
