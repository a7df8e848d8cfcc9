"""`resolve_picks`, the last step of `indexer_topk`: turns picked columns into positions, and completes short rows."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.candidates import check_candidates, normalize_candidates
from sieveops._data.tensors import as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES, Record, record, result, setting
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import CONTEXT, Sample, floats, ints


@record("resolve_picks")
class ResolvePicksCall(Record):
    is_internal = True
    reads_elements = False

    logits: Tensor
    batch: Batch
    cache: PagedCache
    within: Tensor | None
    block_size: int
    columns: Tensor
    return_scores: bool
    out: Tensor = result()
    out_scores: Tensor | None = result()
    scratch_bytes: int = setting(default=DEFAULT_SCRATCH_BYTES)


def resolve_picks(
    logits: Tensor,
    batch: Batch,
    cache: PagedCache,
    within: Tensor | None,
    block_size: int,
    columns: Tensor,
    return_scores: bool,
    *,
    backend: str | None = None,
) -> Any:
    """The positions of `columns [T, k]` of `logits [T, N]`, and with `return_scores` their logits.

    A column outside `[0, N)` gives -1 and -inf. `topk` passes over NaN and -inf, so a row whose last column is negative
    may have lost some. If that row sees k of its columns or fewer, it gets all of those instead.
    """
    call = ResolvePicksCall(
        logits=logits,
        batch=batch,
        cache=cache,
        within=within,
        block_size=block_size,
        columns=columns,
        return_scores=return_scores,
    )
    RESOLVE_PICKS(call, backend)
    return (call.out, call.out_scores) if return_scores else call.out


class _ResolvePicks(Op[ResolvePicksCall]):
    serves_indexer = True

    def check(self, call: ResolvePicksCall) -> Tensor:
        rows = check_candidates(call)
        _, k = check.tensor("columns", call.columns, "Tk", check.INDICES)
        check.shaped("columns", call.columns, (rows, k), check.INDICES, call.device)
        return call.logits

    def describe(self, call: ResolvePicksCall, hardware: Hardware) -> Combination:
        rows, k = call.columns.shape
        return Combination(self.name, hardware, None, torch.int32, k=k, rows=size_class(rows))

    def allocate(self, call: ResolvePicksCall) -> None:
        if call.out is None:
            call.out = call.columns.new_empty(call.columns.shape, dtype=torch.int32)
        if call.return_scores and call.out_scores is None:
            call.out_scores = call.logits.new_empty(call.columns.shape)

    def normalize(self, call: ResolvePicksCall) -> None:
        normalize_candidates(call)
        call.logits, call.columns = unit_stride(call.logits), as_int32(call.columns)

    def sample(self, sample: Sample) -> dict[str, Any]:
        candidates = {"logits": floats(sample.rows, CONTEXT), "batch": sample.batch, "cache": sample.cache}
        picks = {"columns": ints(sample.rows, sample.k), "return_scores": False}
        return {**candidates, "within": None, "block_size": 8, **picks}


RESOLVE_PICKS = _ResolvePicks(ResolvePicksCall, resolve_picks)
