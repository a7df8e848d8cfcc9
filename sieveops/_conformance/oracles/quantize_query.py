"""The oracle of `quantize_query`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sieveops._conformance.oracles import transform
from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.rules import beside, between, exact, magnitudes_between, same_bits
from sieveops._conformance.oracles.stored_bytes import E4M3, quantize, scale_of
from sieveops._data.transforms import Rotary

_UNFOLDING_ERROR = 2.0**-22  # of a scale that is found by dividing the weights


def quantize_query(
    q: Tensor,
    weights: Tensor,
    *,
    scale: float = 1.0,
    dtype: torch.dtype = E4M3,
    rotary: Rotary | None = None,
    hadamard: bool = False,
) -> tuple[Tensor, Tensor]:
    rows = transform.transform(q, rotary=rotary, hadamard=hadamard)
    scales = scale_of(rows, dtype)
    return quantize(rows, scales, dtype), _scaled(weights, scale) * scales[..., 0].float()


def _scaled(weights: Tensor, scale: float) -> Tensor:
    (weights,) = reachable(weights)
    return weights.float() * torch.tensor(scale, dtype=torch.float32, device=weights.device)


def rule(got: Sequence[Tensor], want: tuple[Tensor, Tensor], given: dict[str, Any]) -> None:
    """Exact; or after a rotation or Hadamard, what the writers' rule makes of numbers within the margin."""
    if given["rotary"] is None and not given["hadamard"]:
        same_bits(got[0], want[0], "q")
        exact(got[1], want[1], "weights")
        return
    dtype, weights = given["dtype"], _scaled(given["weights"], given["scale"])[..., None]
    q, folded = beside(got[0], want[0], "q", dtype), beside(got[1], want[1], "weights", torch.float32)[..., None]
    bounds = transform.reference(given["q"], rotary=given["rotary"], hadamard=given["hadamard"]).bounds
    least, most = (scale_of(each, dtype) for each in magnitudes_between(*bounds))
    between(folded, weights * least.float(), weights * most.float(), name="weights")

    # The elements must go with the scale that was folded in, wherever the weight lets it be seen.
    used, is_seen = folded.double() / weights, folded.abs() >= torch.finfo(torch.float32).smallest_normal
    least = least.where(~is_seen, least.maximum(used * (1 - _UNFOLDING_ERROR)))
    most = most.where(~is_seen, most.minimum(used * (1 + _UNFOLDING_ERROR)))
    between(q, *(quantize(rows, scales, dtype) for rows in bounds for scales in (least, most)), name="q")
