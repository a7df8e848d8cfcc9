"""Every private PyTorch call that sieveops makes. The public forms cost more than a launch, or do not exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

__all__ = [
    "assert_on_device",
    "autocast_off",
    "busy_wait",
    "current_gpu",
    "current_raw_stream",
    "dispatch_modes",
    "drop_cublas_workspaces",
    "has_backward_hooks",
    "has_forward_hooks",
    "has_global_forward_hooks",
    "is_autocast_on",
    "mark_static_address",
    "pytree",
    "raw_gpu_empty",
    "storage_at",
]


def _needs_gpu_build(*_: Any) -> int:
    raise RuntimeError("this build of PyTorch has no GPU support")


current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", _needs_gpu_build)
current_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _needs_gpu_build)
drop_cublas_workspaces: Callable[[], object] = getattr(torch._C, "_cuda_clearCublasWorkspaces", _needs_gpu_build)
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack  # how many tracers are watching
is_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
autocast_off = torch._C._DisableAutocast  # on every device at once
storage_at = torch._C._construct_storage_from_data_pointer  # (address, device, bytes); it does not own the memory
busy_wait = torch.cuda._sleep  # for so many cycles of the current stream
assert_on_device = torch._assert_async  # (condition, message), with no host synchronisation


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_forward_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def mark_static_address(tensor: torch.Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)  # which takes seconds to import


# (shape, strides, dtype), on the current GPU and past the dispatcher, as compiled graphs allocate.
raw_gpu_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
