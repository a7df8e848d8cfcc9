"""`indexer_topk` as two chained launches for each run of rows that fits the workspace."""

from collections.abc import Iterator

import torch

from sieveops.backends.cuda import topk
from sieveops.backends.cuda._batch_view import batch_view
from sieveops.backends.cuda._jit import KernelSpec
from sieveops.backends.cuda.sm90 import logits
from sieveops.dispatch import Combination, IndexerTopkCall

_ROW_ALIGNMENT = 32  # logits a cache line


def objections(combination: Combination) -> list[str]:
    return logits.objections(combination)


def variants() -> Iterator[KernelSpec]:
    yield from logits.variants()
    yield from topk.TOPK_OPS["topk"].variants()


def run(call: IndexerTopkCall) -> None:
    q, out, scores, k = logits.aligned_queries(call.q), call.out, call.out_scores, call.k
    rows = q.shape[0]
    view = batch_view(call.batch, call.cache, rows)
    width = -(-max(call.batch.length_limit(call.cache), 1) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    skipped_length = k if scores is None else 0
    run_rows = _rows_per_run(rows, call.max_workspace_bytes // (4 * width))
    scratch = out.new_empty((run_rows, width), dtype=torch.float32)
    if run_rows == rows:
        logits.score_rows(call, q, view, scratch, skipped_length=skipped_length)
        topk.select_seen(scratch, view, k, out, scores)
        return
    for first in range(0, rows, run_rows):
        part, run_logits = slice(first, first + run_rows), scratch[: rows - first]
        logits.score_rows(call, q, view, run_logits, first_row=first, skipped_length=skipped_length)
        topk.select_seen(run_logits, view, k, out[part], None if scores is None else scores[part], first)


def _rows_per_run(rows: int, most: int) -> int:
    if rows <= most:
        return rows
    return most // 16 * 16 or max(most, 1)
