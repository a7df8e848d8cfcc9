"""The step that gives `compat` DeepGEMM's columns."""

import torch

from sieveops._ops.shift_logits import ShiftLogitsCall
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.portable.kernel import PortableOp, portable_spec

_THREADS = 256
_SPECS = {
    dtype: portable_spec("shift_logits", "3Pq2i", THREADS=_THREADS, CELL=cell, UNSEEN_BITS=minus_infinity)
    for dtype, cell, minus_infinity in (
        (torch.float32, "u32", 0xFF800000),
        (torch.bfloat16, "u16", 0xFF80),
        (torch.float16, "u16", 0xFC00),
    )
}


def _shift_logits(call: ShiftLogitsCall) -> None:
    logits = call.logits
    params = (logits.data_ptr(), call.starts.data_ptr(), call.lengths.data_ptr(), logits.stride(0))
    load(_SPECS[logits.dtype], logits.get_device()).launch(
        (logits.shape[0], 1, 1), _THREADS, 0, *params, logits.shape[1], bool(call.clean)
    )


SHIFT_LOGITS = PortableOp(_shift_logits, tuple(_SPECS.values()))
