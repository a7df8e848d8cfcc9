"""Small steps of `dcp` and `compat` that the backend which runs `localize` may also offer, as methods of these names.

They are not ops, because they mean nothing to other callers. Each caller has a slower PyTorch form to fall back on.
The promises of `_calls.py` hold.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._dispatch.hardware import probe
from sieveops._dispatch.selection import Kernel, select
from sieveops.dispatch import Combination, backends


@dataclass(slots=True)
class ShardLengthsCall:
    """`shard_lengths`: how many of the positions that each row sees lie on this rank."""

    batch: Batch
    rank: int
    world_size: int
    interleave: int
    out: Tensor  # [T]


@dataclass(slots=True)
class ShardCandidatesCall:
    """`shard_candidates`: packs a rank's picks as global positions and score bits. A short row's scores become 0."""

    positions: Tensor  # local, contiguous [T, k]
    scores: Tensor  # contiguous [T, k]
    batch: Batch
    rank: int
    world_size: int
    interleave: int
    out: Tensor  # contiguous [2, T, k]


@dataclass(slots=True)
class ShiftLogitsCall:
    """`shift_logits`: moves each row's first `lengths` cells right by its start, in place. They must fit the row."""

    logits: Tensor  # [T, width]
    starts: Tensor  # contiguous int32 [T]
    lengths: Tensor  # contiguous int32 [T]
    clean: bool  # whether the cells that they leave become -inf


def fused_step(name: str, tensor: Tensor, backend: str | None) -> Kernel | None:
    """The step's kernel, or None where the PyTorch form must run, as it must for a tracer."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or torch._C._len_torch_dispatch_stack():
        return None
    if not tensor.is_cuda or tensor.device.index != torch._C._cuda_getDevice():
        return None
    return _offered_beside(
        select(Combination("localize", probe(tensor.device), torch.int32, torch.int32), backend), name
    )


@cache
def _offered_beside(localize: Kernel, name: str) -> Kernel | None:
    owner = next((each for each in backends().values() if getattr(each, "localize", None) == localize), None)
    return getattr(owner, name, None)
