"""`topk`: keeps each row's best k."""

from typing import Any, Protocol

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES, Record, record, result, setting
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import CONTEXT, Sample, floats, ints


@record("topk")
class TopkCall(Record):
    scores: Tensor
    k: int
    lengths: Tensor | None = None
    column_starts: Tensor | None = None
    return_scores: bool = False
    out: Tensor = result()
    out_scores: Tensor | None = result()
    scratch_bytes: int = setting(default=DEFAULT_SCRATCH_BYTES)


def topk(
    scores: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    column_starts: Tensor | None = None,
    return_scores: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Each row's k best positions as int32 `[T, k]`, in ascending position order, then -1.

    It is exact, and the same bit for bit on every backend. Ties go to the lowest position, -0.0 ties with 0.0, and NaN
    and -inf are never chosen.

    Args:
        scores: `[T, N]` in fp32, fp16 or bf16.
        lengths: `[T]`, how many columns each row offers; by default all that follow its start.
        column_starts: `[T]`, the column of each row's position 0. Columns outside `[0, N)` are never chosen.
        return_scores: also return the chosen scores as fp32 `[T, k]`, with -inf beside -1.
    """
    call = TopkCall(
        scores=scores,
        k=k,
        lengths=lengths,
        column_starts=column_starts,
        return_scores=return_scores,
        out=out,  # type: ignore[arg-type]
    )
    TOPK(call, backend)
    return (call.out, call.out_scores) if return_scores else call.out


class Picking(Protocol):
    """What the ops that keep a row's best k share."""

    k: int
    return_scores: bool
    out: Tensor
    out_scores: Tensor | None


def allocate_picks(call: Picking, main: Tensor) -> None:
    if call.out is None:
        call.out = main.new_empty(main.shape[0], call.k, dtype=torch.int32)
    if call.return_scores and call.out_scores is None:
        call.out_scores = main.new_empty(main.shape[0], call.k, dtype=torch.float32)


class _Topk(Op[TopkCall]):
    def check(self, call: TopkCall) -> Tensor:
        rows, _ = check.tensor("scores", call.scores, "TN", check.FLOATS)
        device = call.scores.device
        call.k = check.integer("k", call.k, 0)
        if call.lengths is not None:
            check.shaped("lengths", call.lengths, (rows,), check.INDICES, device)
        if call.column_starts is not None:
            check.shaped("column_starts", call.column_starts, (rows,), check.INDICES, device)
        if call.out is not None:
            check.output(call.out, (rows, call.k), torch.int32, device)
        return call.scores

    def describe(self, call: TopkCall, hardware: Hardware) -> Combination:
        rows = size_class(call.scores.shape[0])
        return Combination(self.name, hardware, call.scores.dtype, torch.int32, k=call.k, rows=rows)

    def allocate(self, call: TopkCall) -> None:
        allocate_picks(call, call.scores)

    def normalize(self, call: TopkCall) -> None:
        call.scores = unit_stride(call.scores)
        if call.lengths is not None:
            call.lengths = as_int32(call.lengths)
        if call.column_starts is not None:
            call.column_starts = as_int32(call.column_starts)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"scores": floats(sample.rows, CONTEXT), "k": sample.k, "lengths": ints(sample.rows)}


TOPK = _Topk(TopkCall, topk)
