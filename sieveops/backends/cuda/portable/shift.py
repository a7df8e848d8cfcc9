"""The step that gives `compat` DeepGEMM's columns."""

import torch

from sieveops._ops.shift_logits import ShiftLogitsCall
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import I32, I64, POINTER, Struct
from sieveops.backends.cuda.portable.kernel import PortableOp, portable_spec

_THREADS = 256
_PARAMS = Struct("Params", logits=POINTER, starts=POINTER, lengths=POINTER, row_stride=I64, width=I32, clean=I32)
_SPECS = {
    dtype: portable_spec("shift_logits", _PARAMS, THREADS=_THREADS, CELL=cell, UNSEEN_BITS=minus_infinity)
    for dtype, cell, minus_infinity in (
        (torch.float32, "u32", 0xFF800000),
        (torch.bfloat16, "u16", 0xFF80),
        (torch.float16, "u16", 0xFC00),
    )
}


def _shift_logits(call: ShiftLogitsCall) -> None:
    logits = call.logits
    params = _PARAMS.fill(
        logits=logits.data_ptr(),
        starts=call.starts.data_ptr(),
        lengths=call.lengths.data_ptr(),
        row_stride=logits.stride(0),
        width=logits.shape[1],
        clean=bool(call.clean),
    )
    load(_SPECS[logits.dtype], logits.get_device()).launch((logits.shape[0], 1, 1), _THREADS, 0, params)


SHIFT_LOGITS = PortableOp(_shift_logits, tuple(_SPECS.values()))
