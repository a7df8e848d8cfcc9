"""The oracle of `window_indices`."""

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import reachable, saturated


def window_indices(lengths: Tensor, window: int) -> Tensor:
    lengths = saturated(*reachable(lengths))[:, None]
    positions = (lengths - window).clamp(min=0) + torch.arange(window, device=lengths.device)
    return positions.where(positions < lengths, -1).int()
