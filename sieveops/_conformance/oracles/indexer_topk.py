"""The oracle of `indexer_topk`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import Rows
from sieveops._conformance.oracles.indexer_logits import LOGIT_MARGIN, Logits, indexer_logits
from sieveops._conformance.oracles.rules import beside, refuse, rounding, underflow, within
from sieveops._conformance.oracles.topk import topk
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache

reference = indexer_logits


def indexer_topk(q: Tensor, weights: Tensor, cache: PagedCache, batch: Batch, k: int, *, rows: Rows = None) -> Tensor:
    """One right answer. `compare.picks` accepts the others that lie within the margin."""
    return best_of(indexer_logits(q, weights, cache, batch, rows=rows), k)


def best_of(logits: Logits, k: int) -> Tensor:
    """`indexer_topk`'s positions for these logits."""
    is_short = logits.seen.sum(1, keepdim=True) <= k
    return topk(logits.values.masked_fill(is_short & logits.seen, 0), k)[0]


def picks(got: Tensor, want: Logits, k: int, scores: Tensor | None = None) -> None:
    """`indexer_topk`'s positions may differ from the oracle's only within the logits' margin of the k-th score."""
    best = best_of(want, k).long()
    got, width = beside(got, best, "positions", torch.int32).long(), want.values.shape[1]
    refuse((got < -1) | (got >= width) | ((got < 0) != (best < 0)), "positions", got, best)
    refuse((got[:, 1:] >= 0) & (got[:, 1:] <= got[:, :-1]), "the order of positions", got[:, 1:], best[:, 1:])
    if got.numel() == 0:
        return
    # One more column stands for -1.
    values = torch.nn.functional.pad(want.values, (0, 1), value=-inf)
    margins = torch.nn.functional.pad(LOGIT_MARGIN * want.magnitudes + underflow(torch.float32), (0, 1))
    ours, theirs = got.where(got >= 0, width), best.where(best >= 0, width)
    kth, where = values.gather(1, theirs).where(best >= 0, inf).min(1, keepdim=True)
    is_close = (values - kth).abs() <= margins + margins.gather(1, theirs.gather(1, where))
    nothing = torch.zeros_like(is_close)
    picked, wanted = nothing.scatter(1, ours, True), nothing.scatter(1, theirs, True)
    refuse((picked != wanted) & ~is_close, "whether [row, position] is picked", picked, wanted)
    if scores is not None:
        scores = beside(scores, best, "scores", torch.float32).double()
        values = values.gather(1, ours)
        within(scores, values, margins.gather(1, ours) + rounding(values.abs(), torch.float32), "scores")


def rule(got: Sequence[Tensor], want: Logits, given: dict[str, Any]) -> None:
    picks(got[0], want, given["k"], got[1] if given["return_scores"] else None)
