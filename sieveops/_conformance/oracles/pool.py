"""The oracle of `pool`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.rules import beside, rounding, within

POOL_MARGIN = 1e-4  # of sum p |v|


class Pooled(NamedTuple):
    """`magnitudes` is `sum p |v|`."""

    values: Tensor
    magnitudes: Tensor


def pool(values: Tensor, gates: Tensor | None, indices: Tensor, *, bias: Tensor | None = None) -> Pooled:
    values, gates, indices, bias = reachable(values, gates, indices, bias)
    # One more token, whose gate is -inf, stands for every index that is left out.
    tokens = indices.long().where((indices >= 0) & (indices < len(values)), len(values))
    gates = torch.zeros_like(values) if gates is None else gates
    logits = torch.nn.functional.pad(gates.double(), (0, 0, 0, 1), value=-inf)[tokens]
    if bias is not None:
        logits = (logits + bias.double()).where((tokens < len(values))[..., None], -inf)
    items = torch.nn.functional.pad(values.double(), (0, 0, 0, 1))[tokens]
    terms = (logits.softmax(1) * items).where(logits != -inf, 0)
    return Pooled(terms.sum(1), terms.abs().sum(1))


def rule(got: Sequence[Tensor], want: Pooled, given: dict[str, Any]) -> float:
    dtype, margin = given["values"].dtype, POOL_MARGIN * want.magnitudes
    pooled = beside(got[0], want.values, "pooled", dtype).double()
    return within(pooled, want.values, margin + rounding(want.values.abs() + margin, dtype), "pooled")
