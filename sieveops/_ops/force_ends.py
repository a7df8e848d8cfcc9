"""`force_ends`, a step of `topk`: copies each row's scores with its first and last few raised to +inf."""

from typing import Any

from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, in_place, record
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import CONTEXT, Sample, floats, ints


@record("force_ends")
class ForceEndsCall(Record):
    is_internal = True

    scores: Tensor
    copy: Tensor = in_place()
    lengths: Tensor | None
    column_starts: Tensor | None
    keep_first: int
    keep_last: int


def force_ends(
    scores: Tensor,
    copy: Tensor,
    lengths: Tensor | None,
    column_starts: Tensor | None,
    keep_first: int,
    keep_last: int,
    *,
    backend: str | None = None,
) -> None:
    """Writes the columns that each row offers to `topk` into `copy`, with +inf for the first and last so many.

    The other cells of `copy` are left as they are, so the cost follows the lengths.
    """
    call = ForceEndsCall(
        scores=scores,
        copy=copy,
        lengths=lengths,
        column_starts=column_starts,
        keep_first=keep_first,
        keep_last=keep_last,
    )
    FORCE_ENDS(call, backend)


class _ForceEnds(Op[ForceEndsCall]):
    def check(self, call: ForceEndsCall) -> Tensor:
        shape = check.tensor("scores", call.scores, "TN", check.FLOATS)
        check.shaped("copy", call.copy, shape, (call.scores.dtype,), call.device)
        if shape[1] > 1 and call.copy.stride(1) != 1:
            raise ValueError(f"copy must have adjacent columns, got strides {call.copy.stride()}")
        for name, bounds in (("lengths", call.lengths), ("column_starts", call.column_starts)):
            if bounds is not None:
                check.shaped(name, bounds, shape[:1], check.INDICES, call.device)
        call.keep_first = check.integer("keep_first", call.keep_first, 0)
        call.keep_last = check.integer("keep_last", call.keep_last, 0)
        return call.scores

    def describe(self, call: ForceEndsCall, hardware: Hardware) -> Combination:
        dtype = call.scores.dtype
        return Combination(self.name, hardware, dtype, dtype, rows=size_class(call.scores.shape[0]))

    def allocate(self, call: ForceEndsCall) -> None:
        pass

    def is_empty(self, call: Any) -> bool:
        return bool(call.scores.numel() == 0)

    def normalize(self, call: ForceEndsCall) -> None:
        call.scores = unit_stride(call.scores)
        if call.lengths is not None:
            call.lengths = as_int32(call.lengths)
        if call.column_starts is not None:
            call.column_starts = as_int32(call.column_starts)

    def sample(self, sample: Sample) -> dict[str, Any]:
        scores, window = floats(sample.rows, CONTEXT), {"lengths": ints(sample.rows), "column_starts": None}
        return {"scores": scores, "copy": scores, **window, "keep_first": 16, "keep_last": 1024}


FORCE_ENDS = _ForceEnds(ForceEndsCall, force_ends)
