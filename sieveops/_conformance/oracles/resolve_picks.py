"""The oracle of `resolve_picks`."""

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.candidates import positions_of_columns
from sieveops._conformance.oracles.common import Sight, reachable, saturated
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache


def resolve_picks(
    logits: Tensor, batch: Batch, cache: PagedCache, within: Tensor | None, block_size: int, columns: Tensor
) -> tuple[Tensor, Tensor]:
    logits, batch, cache, within, columns = reachable(logits, batch, cache, within, columns)
    (rows, width), k, pad = logits.shape, columns.shape[1], torch.nn.functional.pad
    positions = positions_of_columns(rows, width, within, block_size, logits.device)
    seen = Sight(batch, cache, rows).slots(torch.arange(rows, device=logits.device), positions) >= 0
    # One more column stands for none.
    every = pad(torch.arange(width, device=logits.device).where(seen, width), (0, k), value=width).sort(1).values[:, :k]
    columns = saturated(columns)
    is_short = (columns[:, -1:] < 0) & (seen.sum(1, keepdim=True) <= k)
    columns = every.where(is_short, columns.where((columns >= 0) & (columns < width), width))
    return pad(positions, (0, 1), value=-1).gather(1, columns).int(), pad(logits, (0, 1), value=-inf).gather(1, columns)
