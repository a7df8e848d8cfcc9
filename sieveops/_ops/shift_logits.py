"""`shift_logits`, a step of `compat`: gives logits DeepGEMM's columns."""

from typing import Any

from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, in_place, record
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import CONTEXT, Sample, floats, ints


@record("shift_logits")
class ShiftLogitsCall(Record):
    is_internal = True

    logits: Tensor = in_place()
    starts: Tensor
    lengths: Tensor
    clean: bool


def shift_logits(logits: Tensor, starts: Tensor, lengths: Tensor, clean: bool, *, backend: str | None = None) -> None:
    """Moves the first `lengths [T]` cells of each row of `logits [T, N]` right by `starts [T]`, in place.

    A start is clamped to `[0, N]`, and a length to the room after it. The cells that are left behind become -inf if
    `clean`, and otherwise stay as they were.
    """
    SHIFT_LOGITS(ShiftLogitsCall(logits=logits, starts=starts, lengths=lengths, clean=clean), backend)


class _ShiftLogits(Op[ShiftLogitsCall]):
    def check(self, call: ShiftLogitsCall) -> Tensor:
        rows, width = check.tensor("logits", call.logits, "TN", check.FLOATS)
        if rows > 0 and width > 1 and call.logits.stride(1) != 1:
            raise ValueError(f"logits must have adjacent columns, got strides {call.logits.stride()}")
        check.shaped("starts", call.starts, (rows,), check.INDICES, call.logits.device)
        check.shaped("lengths", call.lengths, (rows,), check.INDICES, call.logits.device)
        return call.logits

    def describe(self, call: ShiftLogitsCall, hardware: Hardware) -> Combination:
        dtype = call.logits.dtype
        return Combination(self.name, hardware, dtype, dtype, rows=size_class(call.logits.shape[0]))

    def allocate(self, call: ShiftLogitsCall) -> None:
        pass

    def is_empty(self, call: ShiftLogitsCall) -> bool:
        return call.logits.numel() == 0

    def normalize(self, call: ShiftLogitsCall) -> None:
        call.starts, call.lengths = as_int32(call.starts), as_int32(call.lengths)

    def sample(self, sample: Sample) -> dict[str, Any]:
        rows = sample.rows
        return {"logits": floats(rows, CONTEXT), "starts": ints(rows), "lengths": ints(rows), "clean": True}


SHIFT_LOGITS = _ShiftLogits(ShiftLogitsCall, shift_logits)
