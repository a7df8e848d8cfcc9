"""`indexer_scores_backward`. In the deterministic mode each pick's gradient goes through scratch and a sort."""

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._ops.indexer_scores_backward import IndexerScoresBackwardCall
from sieveops.backends.cuda.codec import constant
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import aligned, load
from sieveops.backends.cuda.params import I32, I64, POINTER, Struct
from sieveops.backends.cuda.sm90.picks.picked import PICKED, SLAB_BYTES, view_picked
from sieveops.backends.torch.training import add_rows

_STAGES = 3
_STORAGE_BYTES = 2 * SLAB_BYTES * (1 + _STAGES) + 2048
_SCRATCH_BYTES, _SORT_BYTES_A_PICK = 256 << 20, 64
_PARAMS = Struct(
    "Params",
    picked=PICKED,
    weights=POINTER,
    weight_stride=I64,
    grad_scores=POINTER,
    grad_score_stride=I64,
    grad_q=POINTER,
    grad_weights=POINTER,
    grad_keys=POINTER,
    is_by_pick=I32,
)


def spec(dtype: torch.dtype) -> KernelSpec:
    defines = (("OPERAND", constant(dtype)), ("STAGES", _STAGES), ("STORAGE_BYTES", _STORAGE_BYTES))
    return KernelSpec("sm90/picks/scores_backward.cu", "scores_backward", _PARAMS, defines, ("HGMMA",))


def run(call: IndexerScoresBackwardCall) -> None:
    q, keys, (rows, width), dim = aligned(call.q), aligned(call.keys), call.indices.shape, call.q.shape[2]

    def launch(part: slice, grad_keys: Tensor) -> None:
        params = _PARAMS.fill(
            picked=view_picked(q[part], keys, call.indices[part]),
            weights=call.weights[part].data_ptr(),
            weight_stride=call.weights.stride(0),
            grad_scores=call.grad_scores[part].data_ptr(),
            grad_score_stride=call.grad_scores.stride(0),
            grad_q=call.out[part].data_ptr(),
            grad_weights=call.out_weights[part].data_ptr(),
            grad_keys=grad_keys.data_ptr(),
            is_by_pick=grad_keys is not call.out_keys,
        )
        load(spec(q.dtype), q.get_device()).launch((part.stop - part.start, 1, 1), 128, _STORAGE_BYTES, params)

    call.out_keys.zero_()
    if call.deterministic and width and len(keys):
        for part in runs(rows, max(_SCRATCH_BYTES // (width * (4 * dim + _SORT_BYTES_A_PICK)), 1)):
            indices = call.indices[part].flatten()
            by_pick = call.out_keys.new_zeros((len(indices), dim))
            launch(part, by_pick)
            add_rows(call.out_keys, indices, by_pick, deterministic=True)
            del by_pick  # before the next one is allocated
    elif rows:
        launch(slice(0, rows), call.out_keys)
