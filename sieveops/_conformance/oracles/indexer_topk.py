"""The oracle of `indexer_topk`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles import rules
from sieveops._conformance.oracles.candidates import by_block
from sieveops._conformance.oracles.common import Rows, reachable, row_numbers, saturated
from sieveops._conformance.oracles.indexer_logits import LOGIT_MARGIN, Logits, indexer_logits
from sieveops._conformance.oracles.rules import beside, refuse, rounding, underflow
from sieveops._conformance.oracles.topk import topk
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache


class Ranked(NamedTuple):
    """The logits by which positions are picked, and the scores by which blocks are if any were asked for."""

    logits: Logits
    blocks: Logits | None


def reference(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    *,
    keep_first: int = 0,
    keep_last: int = 0,
    top_blocks: int | None = None,
    within: Tensor | None = None,
    block_size: int = 8,
    rows: Rows = None,
) -> Ranked:
    values, magnitudes, seen, lengths = indexer_logits(q, weights, cache, batch, rows=rows)
    positions = torch.arange(values.shape[1], device=values.device)
    is_last = positions == lengths[:, None] - 1
    if within is not None:
        blocks, count = saturated(*reachable(within)), len(positions) // block_size + 1
        blocks = blocks.where((blocks >= 0) & (blocks < count), count)[row_numbers(rows, blocks)]
        is_listed = seen.new_zeros((len(seen), count + 1)).scatter_(1, blocks, True)[:, positions // block_size]
        values, seen, is_last = values.where(is_listed, -inf), seen & is_listed, is_last & is_listed
    if keep_first or keep_last:
        values = values.masked_fill(
            seen & ((positions < keep_first) | (positions >= lengths[:, None] - keep_last)), inf
        )
    logits = Logits(values, magnitudes, seen, lengths)
    if top_blocks is None:
        return Ranked(logits, None)
    scores = by_block(values.masked_fill(values.isnan(), -inf).masked_fill(is_last, inf), block_size, -inf).amax(2)
    largest = by_block(magnitudes.where(values.isfinite(), 0), block_size, 0).amax(2)
    return Ranked(logits, Logits(scores, largest, scores > -inf, -(-lengths // block_size)))


def indexer_topk(
    q: Tensor, weights: Tensor, cache: PagedCache, batch: Batch, k: int, *, rows: Rows = None, **options: Any
) -> Any:
    """One right answer: the positions, with `top_blocks` followed by the blocks. `options` are `reference`'s.

    `compare.picks` accepts the others that lie within the margin.
    """
    logits, blocks = reference(q, weights, cache, batch, rows=rows, **options)
    return best_of(logits, k) if blocks is None else (best_of(logits, k), best_of(blocks, options["top_blocks"]))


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
        rules.within(scores, values, margins.gather(1, ours) + rounding(values.abs(), torch.float32), "scores")


def rule(got: Sequence[Tensor], want: Ranked, given: dict[str, Any]) -> None:
    picks(got[0], want.logits, given["k"], got[1] if given["return_scores"] else None)
    if want.blocks is not None:
        picks(got[-1], want.blocks, given["top_blocks"])
