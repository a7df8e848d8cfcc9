"""`window_indices`: the positions of a sliding window."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import Sample, ints


@record("window_indices")
class WindowIndicesCall(Record):
    lengths: Tensor
    window: int
    out: Tensor = result()


def window_indices(lengths: Tensor, window: int, *, out: Tensor | None = None, backend: str | None = None) -> Tensor:
    """Each row's last `window` positions below `lengths [T]`, as int32 `[T, window]`: ascending, then -1."""
    call = WindowIndicesCall(lengths=lengths, window=window, out=out)  # type: ignore[arg-type]
    WINDOW_INDICES(call, backend)
    return call.out


class _WindowIndices(Op[WindowIndicesCall]):
    def check(self, call: WindowIndicesCall) -> Tensor:
        (rows,) = check.tensor("lengths", call.lengths, "T", check.INDICES)
        call.window = check.integer("window", call.window, 0)
        if call.out is not None:
            check.output(call.out, (rows, call.window), torch.int32, call.lengths.device)
        return call.lengths

    def describe(self, call: WindowIndicesCall, hardware: Hardware) -> Combination:
        rows = size_class(call.lengths.shape[0])
        return Combination(self.name, hardware, torch.int32, torch.int32, k=call.window, rows=rows)

    def allocate(self, call: WindowIndicesCall) -> None:
        if call.out is None:
            call.out = call.lengths.new_empty((call.lengths.shape[0], call.window), dtype=torch.int32)

    def normalize(self, call: WindowIndicesCall) -> None:
        call.lengths = as_int32(call.lengths)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"lengths": ints(sample.rows), "window": sample.k}


WINDOW_INDICES = _WindowIndices(WindowIndicesCall, window_indices)
