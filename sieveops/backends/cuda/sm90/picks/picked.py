"""What the kernels over picks share on the host; picked.cuh is its other half."""

import torch
from torch import Tensor

from sieveops._data.checks import INT32_MAX
from sieveops.backends.cuda.params import I32, I64, POINTER, U32, Struct, Values
from sieveops.dispatch import Combination

DTYPES = (torch.bfloat16, torch.float16)
TILE, SLAB_BYTES = 64, 8192
PICKED = Struct(
    "Picked",
    q=POINTER,
    row_stride=I64,
    head_stride=I64,
    keys=POINTER,
    indices=POINTER,
    index_stride=I64,
    key_stride=U32,
    heads=I32,
    row_bytes=I32,
    width=I32,
    num_keys=I32,
)


def objections_to(combination: Combination, most_heads: int, most_dim: int) -> list[str]:
    reasons = []
    if combination.dtype not in DTYPES:
        reasons.append(f"needs q in bf16 or fp16, got {combination.dtype}")
    if combination.heads > most_heads:
        reasons.append(f"needs at most {most_heads} heads, got {combination.heads}")
    if combination.dim % 8 or combination.dim > most_dim:
        reasons.append(f"needs a dim that is a multiple of 8 up to {most_dim}, got {combination.dim}")
    return reasons


def view_picked(q: Tensor, keys: Tensor, indices: Tensor) -> Values:
    """Of `aligned` queries and keys."""
    return PICKED.fill(
        q=q.data_ptr(),
        row_stride=q.stride(0) * q.itemsize,
        head_stride=q.stride(1) * q.itemsize,
        keys=keys.data_ptr(),
        key_stride=keys.stride(0) * q.itemsize,
        indices=indices.data_ptr(),
        index_stride=indices.stride(0),
        heads=q.shape[1],
        row_bytes=q.shape[2] * q.itemsize,
        width=indices.shape[1],
        num_keys=min(len(keys), INT32_MAX),
    )
