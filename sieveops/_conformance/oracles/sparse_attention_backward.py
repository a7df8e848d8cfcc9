"""The oracle of `sparse_attention_backward`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.attention_target import softmax_at
from sieveops._conformance.oracles.common import reachable
from sieveops._conformance.oracles.picked import (
    DOT_MARGIN,
    Bounded,
    KeyGradients,
    as_operand,
    hold,
    joined,
    runs_of_picks,
    times,
)


def sparse_attention_backward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    *,
    counts: Tensor | None = None,
    sink: Tensor | None = None,
    grad_lse: Tensor | None = None,
) -> tuple[Bounded, Bounded, Bounded]:
    q, kv, indices, counts = reachable(q, kv, indices, counts)
    output, lse, grad_output, sink, grad_lse = reachable(output, lse, grad_output, sink, grad_lse)
    terms, grad_q, grad_kv = output.double() * grad_output.double(), [], KeyGradients(kv)
    delta = Bounded(terms.sum(2), DOT_MARGIN * terms.abs().sum(2))
    for picks in runs_of_picks(q, kv, indices, counts):
        logs, grads = lse[picks.rows, :, None].double(), grad_output[picks.rows].double()
        among_keys, used = softmax_at(picks, scale, logs), picks.valid & (logs != -inf)
        share = torch.ones_like(logs) if sink is None else (logs - sink.double()[:, None]).sigmoid()
        values = picks.keys[..., : output.shape[2]].mT
        spread = grads @ values - delta.values[picks.rows, :, None]
        spread_errors = DOT_MARGIN * (grads.abs() @ values.abs()) + delta.margins[picks.rows, :, None]
        direct = torch.zeros_like(logs) if grad_lse is None else grad_lse[picks.rows, :, None].double()
        margins = among_keys.margins * (share * spread.abs() + direct.abs()) + among_keys.values * share * spread_errors
        grad_dots = as_operand(
            scale * among_keys.values * (share * spread + direct), abs(scale) * margins, used, q.dtype
        )
        weights = as_operand(share * among_keys.values, share * among_keys.margins, used, q.dtype)
        grad_q.append(times(grad_dots, picks.keys))
        grad_kv.add(picks, times(grad_dots, picks.q, transposed=True))
        grad_kv.add(picks, times(weights, grads, transposed=True))
    return joined(grad_q), grad_kv.total(), delta


def rule(got: Sequence[Tensor], want: Sequence[Bounded], given: dict[str, Any]) -> float:
    grad_q = hold(got[0], want[0], "q's gradient", given["q"].dtype)
    return max(grad_q, hold(got[1], want[1], "kv's gradient"), hold(got[2], want[2], "delta"))
