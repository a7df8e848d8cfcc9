"""`indexer_topk`: scores the cache and keeps the best k, in bounded memory."""

import copy
from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.candidates import check_blocks
from sieveops._data.chunks import row_chunks, rows_of
from sieveops._data.short_rows import first_seen_positions
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result, setting
from sieveops._ops.block_logits import BLOCK_LOGITS
from sieveops._ops.indexer_logits import (
    INDEXER_LOGITS,
    check_scoring,
    describe_scoring,
    normalize_scoring,
    sample_scoring,
)
from sieveops._ops.mark_logits import MARK_LOGITS
from sieveops._ops.op import Op
from sieveops._ops.resolve_picks import RESOLVE_PICKS
from sieveops._ops.sample import Sample
from sieveops._ops.topk import KEEPING, TOPK, allocate_picks, check_kept

_BYTES_PER_INDEX = 48  # the temporaries behind one pick or one page while short rows are worked out
_MARKING = KEEPING | {"keep_from", "top_blocks"}  # the features that need `mark_logits`
_STEERING = _MARKING | {"within"}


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
    keep_first: int = 0
    keep_last: int = 0
    top_blocks: int | None = None
    within: Tensor | None = None
    block_size: int = setting(default=8)
    out_blocks: Tensor | None = result()
    keep_from: Tensor | None = None  # `dcp`'s form of `keep_last`: [T], each row's first position of those kept


def indexer_topk(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    k: int,
    *,
    keep_first: int = 0,
    keep_last: int = 0,
    top_blocks: int | None = None,
    within: Tensor | None = None,
    block_size: int = 8,
    return_scores: bool = False,
    max_workspace_bytes: int = 256 << 20,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """`topk` of the fp32 `indexer_logits`: int32 `[T, k]`, in ascending position order, then -1.

    A row that sees k positions or fewer gets them all, whatever they score. The result is the positions, and then the
    scores and the blocks if those were asked for.

    Args:
        keep_first, keep_last: so many of a row's first and last positions score +inf. Their sum is at most k.
        top_blocks: also return the row's best n blocks as int32 `[T, n]`, by `topk`'s rules. A block scores the most
            that its positions do, and that of the row's last position scores +inf.
        within: `[T, n]`, ascending and distinct blocks and then -1, as `top_blocks` gives them. The row sees no other
            positions, and the cost follows n. Any other content is safe, with an unspecified result.
        block_size: block b holds so many positions from `b * block_size`.
        return_scores: also return the chosen logits as fp32 `[T, k]`, with -inf beside -1.
        max_workspace_bytes: the most scratch memory to hold at once, unless a single row needs more.
    """
    call = IndexerTopkCall(
        q=q,
        weights=weights,
        cache=cache,
        batch=batch,
        k=k,
        keep_first=keep_first,
        keep_last=keep_last,
        top_blocks=top_blocks,
        within=within,
        block_size=block_size,
        return_scores=return_scores,
        max_workspace_bytes=max_workspace_bytes,
        out=out,  # type: ignore[arg-type]
    )
    INDEXER_TOPK(call, backend)
    if top_blocks is None:
        return (call.out, call.out_scores) if return_scores else call.out
    return (call.out, call.out_scores, call.out_blocks) if return_scores else (call.out, call.out_blocks)


def _parts(whole: Combination) -> tuple[Combination, ...]:
    features, hardware, rows = whole.features, whole.hardware, whole.rows
    scoring = "block_logits" if "within" in features else "indexer_logits"
    logits = whole._replace(op=scoring, out_dtype=torch.float32, k=0, features=frozenset())
    picks = Combination("topk", hardware, torch.float32, torch.int32, k=whole.k, rows=rows)
    if not features & _STEERING:
        return logits, picks._replace(features=features | {"lengths"})
    resolving = Combination("resolve_picks", hardware, None, torch.int32, k=whole.k, rows=rows)
    if not features & _MARKING:
        return logits, picks, resolving
    marking = Combination("mark_logits", hardware, None, torch.int32, rows=rows)
    return logits, marking, picks._replace(features=frozenset({"lengths"})), resolving


class _Chunk:
    """The composite form, on a run of rows whose logits fit the workspace."""

    def __init__(self, call: IndexerTopkCall, rows: slice, batch: Batch, scratch: int, backend: str | None) -> None:
        self._call, self._rows, self._batch, self._scratch, self._backend = call, rows, batch, scratch, backend
        self._within, self._out, self._scores = (
            rows_of(each, rows) for each in (call.within, call.out, call.out_scores)
        )

    def _run(self, op: Op[Any], **arguments: Any) -> Any:
        part = op.record(**arguments, scratch_bytes=self._scratch)
        op.run_part(part, self._backend, self._call.op)
        return part

    def _score(self) -> Tensor:
        call, rows = self._call, self._rows
        scoring = {"q": rows_of(call.q, rows), "weights": rows_of(call.weights, rows), "cache": call.cache}
        if self._within is None:
            return self._run(INDEXER_LOGITS, **scoring, batch=self._batch, clean=False).out
        return self._run(
            BLOCK_LOGITS, **scoring, batch=self._batch, blocks=self._within, block_size=call.block_size
        ).out

    def pick(self) -> None:
        call, batch, out, scores, logits = self._call, self._batch, self._out, self._scores, self._score()
        lengths = batch.row_lengths(out.shape[0]).clamp_(max=batch.length_limit(call.cache))
        results = {"return_scores": call.return_scores, "out": out, "out_scores": scores}
        self._run(TOPK, scores=logits, k=call.k, lengths=lengths, **results)
        seen, is_short = first_seen_positions(batch, call.cache, lengths, call.k)
        out.copy_(torch.where(is_short[:, None], seen, out))
        if scores is not None and logits.shape[1]:
            scores.copy_(logits.gather(1, out.clamp(min=0).long()).masked_fill_(out < 0, -torch.inf))

    def pick_steered(self, is_marked: bool) -> None:
        """With kept positions or blocks. Each step is one small op, which the GPU backends have a kernel for."""
        call, logits, lengths = self._call, self._score(), None
        candidates = {
            "logits": logits,
            "batch": self._batch,
            "cache": call.cache,
            "within": self._within,
            "block_size": call.block_size,
        }
        if is_marked:
            kept = {"keep_first": call.keep_first, "keep_last": call.keep_last}
            keep_from = rows_of(call.keep_from, self._rows)
            marks = self._run(
                MARK_LOGITS, **candidates, **kept, keep_from=keep_from, scores_blocks=bool(call.top_blocks)
            )
            lengths, block_counts = marks.out.unbind()
            if call.top_blocks:
                self._pick_blocks(marks.out_blocks, block_counts)
        columns = self._run(TOPK, scores=logits, k=call.k, lengths=lengths).out
        results = {"return_scores": call.return_scores, "out": self._out, "out_scores": self._scores}
        self._run(RESOLVE_PICKS, **candidates, columns=columns, **results)

    def _pick_blocks(self, scores: Tensor, counts: Tensor) -> None:
        out = rows_of(self._call.out_blocks, self._rows)
        self._run(TOPK, scores=scores, k=self._call.top_blocks, lengths=counts, out=out)
        if self._within is not None and self._within.shape[1]:
            out.copy_(torch.where(out >= 0, self._within.gather(1, out.clamp(min=0).long()), -1))


class _IndexerTopk(Op[IndexerTopkCall]):
    serves_indexer = True
    parts = staticmethod(_parts)

    def check(self, call: IndexerTopkCall) -> Tensor:
        rows = check_scoring(call)
        call.k = check.integer("k", call.k, 0)
        call.keep_first, call.keep_last = check_kept(call.k, call.keep_first, call.keep_last)
        call.block_size = check.integer("block_size", call.block_size, 1)
        if call.top_blocks is not None:
            call.top_blocks = check.integer("top_blocks", call.top_blocks, 0)
        if call.within is not None:
            check_blocks("within", call.within, call.block_size, rows, call.q.device)
        if call.keep_from is not None:
            check.shaped("keep_from", call.keep_from, (rows,), check.INDICES, call.q.device)
        call.max_workspace_bytes = check.integer("max_workspace_bytes", call.max_workspace_bytes, 0, 2**63 - 1)
        if call.out is not None:
            check.output(call.out, (rows, call.k), torch.int32, call.q.device)
        return call.q

    def describe(self, call: IndexerTopkCall, hardware: Hardware) -> Combination:
        logits_bytes = 4 * call.q.shape[0] * call.batch.length_limit(call.cache)
        combination = describe_scoring(self.name, call, hardware, torch.int32, call.k)
        return combination._replace(outgrows_workspace=logits_bytes > call.max_workspace_bytes)

    def allocate(self, call: IndexerTopkCall) -> None:
        allocate_picks(call, call.q)
        if call.top_blocks is not None and call.out_blocks is None:
            call.out_blocks = call.q.new_empty(call.q.shape[0], call.top_blocks, dtype=torch.int32)

    def is_empty(self, call: Any) -> bool:
        return bool(call.out.numel() == 0 and (call.out_blocks is None or call.out_blocks.numel() == 0))

    def normalize(self, call: IndexerTopkCall) -> None:
        normalize_scoring(call)
        if call.within is not None:
            call.within = as_int32(call.within)
        if call.keep_from is not None:
            call.keep_from = as_int32(call.keep_from)

    def compose(self, call: IndexerTopkCall, backend: str | None) -> None:
        # Half of the workspace holds a chunk's logits, and the parts' temporaries get the rest.
        half, features = call.max_workspace_bytes // 2, call.features_in_use()
        whole = copy.copy(call.batch)
        whole.max_length = call.batch.length_limit(call.cache)  # a bound past the table must not widen the logits
        if features & _STEERING:
            width = whole.max_length if call.within is None else call.within.shape[1] * call.block_size
            blocks = 0 if call.top_blocks is None else width // call.block_size + 1 + 6 * call.top_blocks
            row_bytes = 4 * (width + call.k + blocks + 2)
        else:
            pages = 0 if call.batch.block_table is None else call.batch.block_table.shape[1]
            row_bytes = max(4 * whole.max_length, _BYTES_PER_INDEX * (call.k + pages))
        for rows, batch in row_chunks(whole, call.q.shape[0], half // row_bytes):
            chunk = _Chunk(call, rows, batch, half, backend)
            if features & _STEERING:
                chunk.pick_steered(bool(features & _MARKING))
            else:
                chunk.pick()

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {**sample_scoring(sample), "k": sample.k}


INDEXER_TOPK = _IndexerTopk(IndexerTopkCall, indexer_topk)
