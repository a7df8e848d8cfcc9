"""The oracle of `attention_target`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.picked import (
    SUM_MARGIN,
    Bounded,
    Picks,
    hold,
    joined,
    runs_of_picks,
)


def softmax_at(picks: Picks, scale: float, lse: Tensor) -> Bounded:
    """`exp(scale * dots - lse)`, for `lse [rows, H, 1]`."""
    used = picks.valid & (lse != -inf)
    values = (picks.dots * scale - lse).exp()
    return Bounded(values.where(used, 0), (values * (abs(scale) * picks.errors + SUM_MARGIN)).where(used, 0))


def attention_target(q: Tensor, kv: Tensor, indices: Tensor, scale: float, lse: Tensor) -> Bounded:
    q, kv, indices, lse = reachable(q, kv, indices, lse)
    parts = (softmax_at(picks, scale, lse[picks.rows, :, None].double()) for picks in runs_of_picks(q, kv, indices))
    return joined([Bounded(values.sum(1), margins.sum(1)) for values, margins in parts])


def rule(got: Sequence[Tensor], want: Bounded, given: dict[str, Any]) -> float:
    flushed = given["q"].shape[1] * torch.finfo(torch.float32).smallest_normal
    return hold(got[0], want._replace(margins=want.margins + flushed), "target")
