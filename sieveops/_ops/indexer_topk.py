"""`indexer_topk`: scores the cache and keeps the best k, in bounded memory."""

import copy
from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.chunks import row_chunks
from sieveops._data.short_rows import first_seen_positions
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result, setting
from sieveops._ops.indexer_logits import (
    INDEXER_LOGITS,
    IndexerLogitsCall,
    check_scoring,
    describe_scoring,
    normalize_scoring,
    sample_scoring,
)
from sieveops._ops.op import Op
from sieveops._ops.sample import Sample
from sieveops._ops.topk import TOPK, TopkCall, allocate_picks

_BYTES_PER_INDEX = 48  # the temporaries behind one pick or one page while short rows are worked out


@record("indexer_topk")
class IndexerTopkCall(Record):
    q: Tensor
    weights: Tensor
    cache: PagedCache
    batch: Batch
    k: int
    return_scores: bool = False
    max_workspace_bytes: int = setting(default=256 << 20)
    out: Tensor = result()
    out_scores: Tensor | None = result()


def indexer_topk(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    k: int,
    *,
    return_scores: bool = False,
    max_workspace_bytes: int = 256 << 20,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """`topk` of the fp32 `indexer_logits`: int32 `[T, k]`, in ascending position order, then -1.

    A row that sees k positions or fewer gets them all, whatever they score.

    Args:
        return_scores: also return the chosen logits as fp32 `[T, k]`, with -inf beside -1.
        max_workspace_bytes: the most scratch memory to hold at once, unless a single row needs more.
    """
    call = IndexerTopkCall(
        q=q,
        weights=weights,
        cache=cache,
        batch=batch,
        k=k,
        return_scores=return_scores,
        max_workspace_bytes=max_workspace_bytes,
        out=out,  # type: ignore[arg-type]
    )
    INDEXER_TOPK(call, backend)
    return (call.out, call.out_scores) if return_scores else call.out


def _parts(whole: Combination) -> tuple[Combination, Combination]:
    logits = whole._replace(op="indexer_logits", out_dtype=torch.float32, k=0, features=frozenset())
    features = whole.features | {"lengths"}
    picks = Combination(
        "topk", whole.hardware, torch.float32, torch.int32, k=whole.k, features=features, rows=whole.rows
    )
    return logits, picks


class _IndexerTopk(Op[IndexerTopkCall]):
    serves_indexer = True
    parts = staticmethod(_parts)

    def check(self, call: IndexerTopkCall) -> Tensor:
        rows = check_scoring(call)
        call.k = check.integer("k", call.k, 0)
        call.max_workspace_bytes = check.integer("max_workspace_bytes", call.max_workspace_bytes, 0, 2**63 - 1)
        if call.out is not None:
            check.output(call.out, (rows, call.k), torch.int32, call.q.device)
        return call.q

    def describe(self, call: IndexerTopkCall, hardware: Hardware) -> Combination:
        return describe_scoring(self.name, call, hardware, torch.int32, call.k)

    def allocate(self, call: IndexerTopkCall) -> None:
        allocate_picks(call, call.q)

    def normalize(self, call: IndexerTopkCall) -> None:
        normalize_scoring(call)

    def compose(self, call: IndexerTopkCall, backend: str | None) -> None:
        # Half of the workspace holds a chunk's logits, and the parts' temporaries get the rest.
        half = call.max_workspace_bytes // 2
        pages = 0 if call.batch.block_table is None else call.batch.block_table.shape[1]
        whole = copy.copy(call.batch)
        whole.max_length = call.batch.length_limit(call.cache)  # a bound past the table must not widen the logits
        row_bytes = max(4 * whole.max_length, _BYTES_PER_INDEX * (call.k + pages))
        for rows, batch in row_chunks(whole, call.q.shape[0], half // row_bytes):
            self._compose_chunk(call, rows, batch, half, backend)

    def _compose_chunk(
        self, call: IndexerTopkCall, rows: slice, batch: Batch, scratch: int, backend: str | None
    ) -> None:
        device, out = call.q.device, call.out[rows]
        scores = None if call.out_scores is None else call.out_scores[rows]
        scoring = IndexerLogitsCall(
            q=call.q[rows],
            weights=call.weights[rows],
            cache=call.cache,
            batch=batch,
            clean=False,
            scratch_bytes=scratch,
        )
        INDEXER_LOGITS.run(scoring, backend, device, self.name)
        lengths = batch.row_lengths(out.shape[0]).clamp_(max=batch.length_limit(call.cache))
        picking = TopkCall(
            scores=scoring.out,
            k=call.k,
            lengths=lengths,
            return_scores=call.return_scores,
            out=out,
            out_scores=scores,
            scratch_bytes=scratch,
        )
        TOPK.run(picking, backend, device, self.name)

        seen, is_short = first_seen_positions(batch, call.cache, lengths, call.k)
        out.copy_(torch.where(is_short[:, None], seen, out))
        if scores is not None and scoring.out.shape[1]:
            scores.copy_(scoring.out.gather(1, out.clamp(min=0).long()).masked_fill_(out < 0, -torch.inf))

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {**sample_scoring(sample), "k": sample.k}


INDEXER_TOPK = _IndexerTopk(IndexerTopkCall, indexer_topk)
