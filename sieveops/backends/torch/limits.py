"""What a device allows, and how work is cut to fit it."""

import torch

from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES

_HOST_TILE_BYTES = 16 << 20  # larger tiles fall out of a CPU's caches


def has_every_dtype(device: torch.device) -> bool:
    """Whether float64 and fp8 exist there. Ascend A2 and A3 have neither."""
    return device.type in ("cpu", "cuda")


def is_host(device: torch.device) -> bool:
    """Whether reading a tensor's values costs no synchronisation, so that they may bound the work."""
    return device.type == "cpu"


def matmul_dtype(device: torch.device) -> torch.dtype:
    """float64 is beyond the reach of the TF32 and bf16 settings, and holds a dot of 8-bit values exactly."""
    return torch.float64 if has_every_dtype(device) else torch.float32


def fitting(item_bytes: int, device: torch.device, scratch_bytes: int = DEFAULT_SCRATCH_BYTES) -> int:
    """How many items one tile may hold: at least one."""
    budget = min(scratch_bytes, _HOST_TILE_BYTES) if is_host(device) else scratch_bytes
    return max(budget // max(item_bytes, 1), 1)
