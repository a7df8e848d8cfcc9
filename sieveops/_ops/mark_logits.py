"""`mark_logits`, a step of `indexer_topk`: raises the kept positions to +inf, and scores whole blocks."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.candidates import check_candidates, normalize_candidates
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES, Record, in_place, record, result, setting
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import CONTEXT, Sample, floats


@record("mark_logits")
class MarkLogitsCall(Record):
    is_internal = True
    reads_elements = False

    logits: Tensor = in_place()
    batch: Batch
    cache: PagedCache
    within: Tensor | None
    block_size: int
    keep_first: int
    keep_last: int
    keep_from: Tensor | None
    scores_blocks: bool
    out: Tensor = result()  # contiguous
    out_blocks: Tensor | None = result()  # contiguous
    scratch_bytes: int = setting(default=DEFAULT_SCRATCH_BYTES)

    @property
    def keeps(self) -> bool:
        return bool(self.keep_first or self.keep_last or self.keep_from is not None)


def mark_logits(
    logits: Tensor,
    batch: Batch,
    cache: PagedCache,
    within: Tensor | None,
    block_size: int,
    keep_first: int,
    keep_last: int,
    keep_from: Tensor | None,
    scores_blocks: bool,
    *,
    backend: str | None = None,
) -> Any:
    """Writes +inf into `logits [T, N]` where a row sees a position that it must keep.

    Those lie under `keep_first`, or from `keep_from [T]` on, which by default is `keep_last` before the row's length.

    Returns:
        int32 `[2, T]`: how many columns of each row count, and how many blocks they make. That is all of them with
        `within`, and otherwise the row's length. With `scores_blocks`, also each of those blocks' largest logit that is
        not NaN, or +inf for the block of the row's last position. Cells past a row's blocks are unspecified.
    """
    call = MarkLogitsCall(
        logits=logits,
        batch=batch,
        cache=cache,
        within=within,
        block_size=block_size,
        keep_first=keep_first,
        keep_last=keep_last,
        keep_from=keep_from,
        scores_blocks=scores_blocks,
    )
    MARK_LOGITS(call, backend)
    return (call.out, call.out_blocks) if scores_blocks else call.out


class _MarkLogits(Op[MarkLogitsCall]):
    serves_indexer = True

    def check(self, call: MarkLogitsCall) -> Tensor:
        rows = check_candidates(call)
        if call.logits.shape[1] > 1 and call.logits.stride(1) != 1:
            raise ValueError(f"logits must have adjacent columns, got strides {call.logits.stride()}")
        call.keep_first = check.integer("keep_first", call.keep_first, 0)
        call.keep_last = check.integer("keep_last", call.keep_last, 0)
        if call.keep_from is not None:
            check.shaped("keep_from", call.keep_from, (rows,), check.INDICES, call.device)
        return call.logits

    def describe(self, call: MarkLogitsCall, hardware: Hardware) -> Combination:
        return Combination(self.name, hardware, None, torch.int32, rows=size_class(call.logits.shape[0]))

    def allocate(self, call: MarkLogitsCall) -> None:
        rows, width = call.logits.shape
        if call.out is None:
            call.out = call.logits.new_empty((2, rows), dtype=torch.int32)
        if call.scores_blocks and call.out_blocks is None:
            call.out_blocks = call.logits.new_empty((rows, -(-width // call.block_size)))

    def normalize(self, call: MarkLogitsCall) -> None:
        normalize_candidates(call)
        if call.keep_from is not None:
            call.keep_from = as_int32(call.keep_from)

    def sample(self, sample: Sample) -> dict[str, Any]:
        candidates = {"logits": floats(sample.rows, CONTEXT), "batch": sample.batch, "cache": sample.cache}
        kept = {"keep_first": 16, "keep_last": 1024, "keep_from": None}
        return {**candidates, "within": None, "block_size": 8, **kept, "scores_blocks": True}


MARK_LOGITS = _MarkLogits(MarkLogitsCall, mark_logits)
