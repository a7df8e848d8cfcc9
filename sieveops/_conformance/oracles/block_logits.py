"""The oracle of `block_logits`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.candidates import positions_of_columns
from sieveops._conformance.oracles.common import Rows, reachable, row_numbers
from sieveops._conformance.oracles.indexer_logits import Logits, indexer_logits, logits
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache


def block_logits(
    q: Tensor, weights: Tensor, cache: PagedCache, batch: Batch, blocks: Tensor, block_size: int, *, rows: Rows = None
) -> Logits:
    whole, (blocks,) = indexer_logits(q, weights, cache, batch, rows=rows), reachable(blocks)
    blocks, width = blocks[row_numbers(rows, blocks)], whole.values.shape[1]
    positions = positions_of_columns(len(blocks), blocks.shape[1] * block_size, blocks, block_size, blocks.device)
    columns = positions.where((positions >= 0) & (positions < width), width)  # one more, which no row sees
    values, magnitudes, seen = (
        torch.nn.functional.pad(cells, (0, 1), value=filler).gather(1, columns)
        for cells, filler in ((whole.values, -inf), (whole.magnitudes, 0), (whole.seen, False))
    )
    return Logits(values, magnitudes, seen, torch.full_like(whole.lengths, columns.shape[1]))


def rule(got: Sequence[Tensor], want: Logits, given: dict[str, Any]) -> float:
    return logits(got[0], want)
