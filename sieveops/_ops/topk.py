"""`topk`: keeps each row's best k."""

from typing import Any, Protocol

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.chunks import rows_of, runs_within
from sieveops._data.tensors import as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES, Record, record, result, setting
from sieveops._ops.force_ends import FORCE_ENDS, ForceEndsCall
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import CONTEXT, Sample, floats, ints

KEEPING = frozenset({"keep_first", "keep_last"})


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
    keep_first: int = 0
    keep_last: int = 0


def topk(
    scores: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    column_starts: Tensor | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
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
        keep_first, keep_last: so many of the first and last columns that a row offers score +inf.
            Their sum is at most k.
        return_scores: also return the chosen scores as fp32 `[T, k]`, with -inf beside -1.
    """
    call = TopkCall(
        scores=scores,
        k=k,
        lengths=lengths,
        column_starts=column_starts,
        keep_first=keep_first,
        keep_last=keep_last,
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


def check_kept(k: int, keep_first: int, keep_last: int) -> tuple[int, int]:
    keep_first, keep_last = check.integer("keep_first", keep_first, 0), check.integer("keep_last", keep_last, 0)
    if keep_first + keep_last > k:
        raise ValueError(f"keep_first + keep_last must be at most k, which is {k}, got {keep_first} + {keep_last}")
    return keep_first, keep_last


def allocate_picks(call: Picking, main: Tensor) -> None:
    if call.out is None:
        call.out = main.new_empty(main.shape[0], call.k, dtype=torch.int32)
    if call.return_scores and call.out_scores is None:
        call.out_scores = main.new_empty(main.shape[0], call.k, dtype=torch.float32)


def _parts(whole: Combination) -> tuple[Combination, ...]:
    if not whole.features & KEEPING:
        return ()
    forcing = Combination("force_ends", whole.hardware, whole.dtype, whole.dtype, rows=whole.rows)
    return forcing, whole._replace(features=whole.features - KEEPING)


class _Topk(Op[TopkCall]):
    parts = staticmethod(_parts)

    def check(self, call: TopkCall) -> Tensor:
        rows, _ = check.tensor("scores", call.scores, "TN", check.FLOATS)
        device = call.scores.device
        call.k = check.integer("k", call.k, 0)
        call.keep_first, call.keep_last = check_kept(call.k, call.keep_first, call.keep_last)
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

    def compose(self, call: TopkCall, backend: str | None) -> None:
        """The scores are the caller's, so the kept ones are raised in a copy."""
        num_rows, width = call.scores.shape
        for rows in runs_within(num_rows, call.scratch_bytes, width * call.scores.itemsize):
            scores, lengths, starts, out, out_scores = (
                rows_of(each, rows)
                for each in (call.scores, call.lengths, call.column_starts, call.out, call.out_scores)
            )
            copy, window = scores.new_empty(scores.shape), {"lengths": lengths, "column_starts": starts}
            kept: dict[str, Any] = {"keep_first": call.keep_first, "keep_last": call.keep_last}
            FORCE_ENDS.run_part(ForceEndsCall(scores=scores, copy=copy, **window, **kept), backend, self.name)
            picking = TopkCall(
                scores=copy, k=call.k, **window, return_scores=call.return_scores, out=out, out_scores=out_scores
            )
            self.run_part(picking, backend, self.name)
            del copy, picking  # or they would outlive the next run's allocation

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"scores": floats(sample.rows, CONTEXT), "k": sample.k, "lengths": ints(sample.rows)}


TOPK = _Topk(TopkCall, topk)
