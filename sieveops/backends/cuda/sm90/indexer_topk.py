"""`indexer_topk` as two chained launches for each run of rows that fits the workspace, or by shortlists."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from sieveops._data.chunks import runs
from sieveops._torch_internals import raw_gpu_empty
from sieveops.backends.cuda import topk
from sieveops.backends.cuda.batch_view import batch_view, with_tensors_of
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.partition import Partition, prepared_by_partition
from sieveops.backends.cuda.sm90 import logits, shortlist
from sieveops.dispatch import Combination, IndexerTopkCall

_KEEPING = ("keep_first", "keep_last", "keep_from")  # served only by shortlists
features = ("return_scores", *_KEEPING)

_ROW_ALIGNMENT = 32  # logits a cache line
_DECODE_ROWS = 4  # a request has no more rows in decode
_RUNS_FOR_A_SHORTLISTED_ONE = 4  # with fewer, sampling and sorting the lists cost more than they save


def objections(combination: Combination) -> list[str]:
    reasons = logits.objections(combination)
    if not reasons and not combination.features.isdisjoint(_KEEPING):
        reasons += shortlist.objections(combination.k, combination.alignment)
        if combination.rows == "few" or 0 < combination.rows_per_request <= _DECODE_ROWS:
            reasons.append(f"needs over 16 rows, and over {_DECODE_ROWS} a request, to keep positions")
    return reasons


def variants() -> Iterator[KernelSpec]:
    yield from logits.variants()
    yield from topk.TOPK_OPS["topk"].variants()
    yield from shortlist.kernels.variants()


@prepared_by_partition
def run(call: IndexerTopkCall, partition: Partition) -> Callable[[IndexerTopkCall], None]:
    rows, k = call.q.shape[0], call.k
    width = -(-max(call.batch.length_limit(call.cache), 1) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    skipped_length = k if call.out_scores is None else 0
    most_rows = call.max_workspace_bytes // (4 * width)
    if not call.features_in_use().isdisjoint(_KEEPING) or _gains_from_shortlists(call, max(most_rows, 1)):
        return shortlist.prepare(call, partition)
    if rows > most_rows:
        return partial(_run_in_parts, most_rows // 16 * 16 or max(most_rows, 1), width, skipped_length, partition)
    like = call.weights.new_empty(rows, width)
    score = logits.prepare_rows(call, like, partition, skipped_length=skipped_length)
    select = topk.prepare_seen(like, k, call.out, call.out_scores, partition)
    first_view = batch_view(call.batch, call.cache, rows)

    def launch(call: IndexerTopkCall) -> None:
        scratch = raw_gpu_empty((rows, width), (width, 1), torch.float32)
        view = with_tensors_of(call.batch, first_view)
        score(call, logits.aligned_queries(call.q), view, scratch)
        select(scratch, view, call.out, call.out_scores)

    return launch


def _gains_from_shortlists(call: IndexerTopkCall, most_rows: int) -> bool:
    """Where a long prefill or a loose bound would cut the logits into many runs of `most_rows`."""
    if shortlist.objections(call.k, call.cache._alignment):
        return False
    rows, sized = call.q.shape[0], shortlist.plan(call)
    return sized.stride > 0 and -(-rows // most_rows) >= _RUNS_FOR_A_SHORTLISTED_ONE * -(-rows // sized.run_rows)


def _run_in_parts(run_rows: int, width: int, skipped_length: int, partition: Partition, call: IndexerTopkCall) -> None:
    q, out, scores = logits.aligned_queries(call.q), call.out, call.out_scores
    rows = q.shape[0]
    view, scratch = batch_view(call.batch, call.cache, rows), out.new_empty((run_rows, width), dtype=torch.float32)
    for part in runs(rows, run_rows):
        run_logits = scratch[: part.stop - part.start]
        score = logits.prepare_rows(call, run_logits, partition, first_row=part.start, skipped_length=skipped_length)
        score(call, q, view, run_logits)
        topk.select_seen(run_logits, view, call.k, out[part], None if scores is None else scores[part], part.start)
