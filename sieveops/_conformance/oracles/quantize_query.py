"""The oracle of `quantize_query`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.rules import exact, same_bits
from sieveops._conformance.oracles.stored_bytes import E4M3, quantize, scale_of


def quantize_query(
    q: Tensor, weights: Tensor, *, scale: float = 1.0, dtype: torch.dtype = E4M3
) -> tuple[Tensor, Tensor]:
    q, weights = reachable(q, weights)
    scales = scale_of(q.double(), dtype)
    scaled_weights = weights.float() * torch.tensor(scale, dtype=torch.float32, device=q.device)
    return quantize(q.double(), scales, dtype), scaled_weights * scales[..., 0].float()


def rule(got: Sequence[Tensor], want: tuple[Tensor, Tensor], given: dict[str, Any]) -> None:
    same_bits(got[0], want[0], "q")
    exact(got[1], want[1], "weights")
