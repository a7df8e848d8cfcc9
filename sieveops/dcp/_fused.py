"""Finds single-kernel forms of the small steps around the collectives.

In PyTorch each step takes 10 to 25 launches, which is longer than a rank's whole share of a small decode batch.
"""

from functools import cache

import torch
from torch import Tensor

from sieveops.dispatch import Combination, backends
from sieveops.dispatch._hardware import probe
from sieveops.dispatch._selection import Kernel, select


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
