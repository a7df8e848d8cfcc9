"""`indexer_topk`: the logits and then the top-k, over runs of rows that fit the workspace."""

from collections.abc import Iterator

import triton
from torch import Tensor

from sieveops._data.checks import INT32_MAX
from sieveops._data.chunks import runs_within
from sieveops.backends.triton.lib.batch_view import view_batch
from sieveops.backends.triton.lib.launch import Device
from sieveops.backends.triton.lib.selection import UNRANKED
from sieveops.backends.triton.lib.tensor_view import strided
from sieveops.backends.triton.logits.kernels import Logits
from sieveops.backends.triton.logits.run import Scorer, score
from sieveops.backends.triton.topk import run as topk
from sieveops.backends.triton.topk.shortlist import UNSEEN_BITS
from sieveops.dispatch import IndexerTopkCall

_LINE = 32  # logits in a cache line


def indexer_topk(call: IndexerTopkCall, device: Device) -> None:
    windows = view_batch(call.batch, call.cache, call.q.shape[0])._replace(has_starts=0)
    for rows, scores in scored_runs(call, device, score, UNSEEN_BITS.value):
        spare_bytes = _usable_bytes(call) - scores.untyped_storage().nbytes()
        topk.pick(call, device, scores, rows, windows, UNRANKED.value, spare_bytes)


def _usable_bytes(call: IndexerTopkCall) -> int:
    """Leaves room for the allocator's rounding."""
    return call.max_workspace_bytes * 15 // 16


def cut_into_runs(call: IndexerTopkCall) -> tuple[list[slice], int]:
    """Runs of rows that fit the workspace, and the width of their logits."""
    num_rows, heads, dim = call.q.shape
    width = triton.cdiv(min(call.batch.length_limit(call.cache), INT32_MAX), _LINE) * _LINE
    # Beside the logits there is first a copy of a misaligned query, and then the selection's scratch.
    row_bytes = 4 * width + max(heads * dim * call.q.itemsize, topk.shortlist_bytes(width, call.k))
    return list(runs_within(num_rows, _usable_bytes(call), row_bytes)), width


def scored_runs(
    call: IndexerTopkCall, device: Device, scorer: Scorer, unseen_bits: int
) -> Iterator[tuple[slice, Tensor]]:
    """Each run of rows with its logits, which the next run's overwrite."""
    (runs, width), batch = cut_into_runs(call), view_batch(call.batch, call.cache, call.q.shape[0])
    scratch = call.weights.new_empty((runs[0].stop, width))
    for rows in runs:
        scores = scratch[: rows.stop - rows.start]
        scorer(call, device, rows, batch, Logits(strided(scores), rows.start, 0, unseen_bits))
        yield rows, scores
