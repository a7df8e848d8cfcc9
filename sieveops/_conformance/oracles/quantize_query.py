"""The oracle of `quantize_query`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sieveops._conformance.oracles import transform
from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.rules import beside, between, exact, magnitudes_between, same_bits
from sieveops._conformance.oracles.stored_bytes import E2M1, E4M3, quantize, scale_of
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
    fp4: bool = False,
) -> tuple[Tensor, Tensor]:
    rows = transform.transform(q, rotary=rotary, hadamard=hadamard)
    if fp4:
        rows = _in_mxfp4(rows, _mx_scales(rows))
    scales = scale_of(rows, dtype)
    return quantize(rows, scales, dtype), _scaled(weights, scale) * scales[..., 0].float()


def _mx_scales(rows: Tensor) -> Tensor:
    return scale_of(rows.unflatten(2, (rows.shape[2] // 32, 32)), E2M1)[..., 0].repeat_interleave(32, 2)


def _in_mxfp4(rows: Tensor, scales: Tensor) -> Tensor:
    return quantize(rows, scales, E2M1) * scales


def _bounds_in_mxfp4(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """A group on a boundary may take either scale, and one that is all within the margin of 0 any below its largest."""
    least, most = map(_mx_scales, magnitudes_between(low, high))
    low, high = torch.stack([_in_mxfp4(rows, each) for rows in (low, high) for each in (least, most)]).aminmax(dim=0)
    is_settled = most <= 2 * least
    return low.where(is_settled, -6 * most), high.where(is_settled, 6 * most)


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
    if given["fp4"]:
        bounds = _bounds_in_mxfp4(*bounds)
    least, most = (scale_of(each, dtype) for each in magnitudes_between(*bounds))
    between(folded, weights * least.float(), weights * most.float(), name="weights")

    # The elements must go with the scale that was folded in, wherever the weight lets it be seen.
    used, is_seen = folded.double() / weights, folded.abs() >= torch.finfo(torch.float32).smallest_normal
    least = least.where(~is_seen, least.maximum(used * (1 - _UNFOLDING_ERROR)))
    most = most.where(~is_seen, most.minimum(used * (1 + _UNFOLDING_ERROR)))
    between(q, *(quantize(rows, scales, dtype) for rows in bounds for scales in (least, most)), name="q")
