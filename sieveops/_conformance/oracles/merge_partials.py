"""The oracle of `merge_partials`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.rules import beside, rounding, within
from sieveops._conformance.oracles.sparse_attention import Attention, logarithm, sink_share

MERGE_MARGIN = 1e-4  # of sum p |out|


def merge_partials(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], *, sink: Tensor | None = None
) -> Attention:
    """`max` is that of the parts' lses."""
    outs, lses, sink = reachable(outs, lses, sink)
    parts, logs = _stacked(outs), _stacked(lses)
    used = logs.isfinite()
    logs, parts = logs.where(used, -inf), parts.where(used[..., None], 0)
    lse = logs.logsumexp(0)
    shares = ((logs - lse).exp()[..., None] * sink_share(lse, sink)).where(used[..., None], 0)
    largest = torch.cat([logs, torch.full_like(lse, -inf)[None]]).amax(0)
    return Attention((shares * parts).sum(0), lse, largest, (shares * parts.abs()).sum(0))


def _stacked(parts: Tensor | Sequence[Tensor]) -> Tensor:
    return parts.double() if isinstance(parts, Tensor) else torch.stack([part.double() for part in parts])


def merged(out: Tensor, lse: Tensor, want: Attention) -> float:
    """`merge_partials` works in fp32 and rounds once. Returns the worst error as a share of its bound."""
    logarithm(lse, want, "lse")
    margin = MERGE_MARGIN * want.magnitudes
    bound = margin + rounding(want.out.abs() + margin, out.dtype)
    return within(beside(out, want.out, "out").double(), want.out, bound, "out")


def rule(got: Sequence[Tensor], want: Attention, given: dict[str, Any]) -> float:
    return merged(got[0], got[1], want)
