"""PyTorch's global and per-thread settings, none of which may change an op's result."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def _setting(read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> Iterator[None]:
    previous = read()
    write(value)
    try:
        yield
    finally:
        write(previous)


def ambient_states(device: torch.device) -> dict[str, Callable[[], AbstractContextManager[Any]]]:
    """Makers of context managers, by name."""
    default_dtype = partial(_setting, torch.get_default_dtype, torch.set_default_dtype)
    matmul_precision = partial(_setting, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    determinism = partial(_setting, torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)
    return {
        "bf16 autocast": partial(torch.autocast, device.type, torch.bfloat16),
        "fp16 autocast": partial(torch.autocast, device.type, torch.float16),
        "a default dtype of bf16": partial(default_dtype, torch.bfloat16),
        "a default dtype of float64": partial(default_dtype, torch.float64),
        "another default device": partial(torch.device, "meta"),
        "medium matmul precision": partial(matmul_precision, "medium"),
        "deterministic algorithms": partial(determinism, "error"),
        "inference mode": torch.inference_mode,
    }
