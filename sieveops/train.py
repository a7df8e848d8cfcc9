"""Differentiable sparse attention and the indexer's loss, on plain tensors.

Keys are `[S, D]` in the queries' dtype, and `indices [T, K]` name their rows; one outside `[0, S)` is ignored. Under
autocast, queries and keys are first cast to its dtype. Key gradients are summed in fp32, and may differ in their last
bits between runs unless `deterministic=True` or `torch.use_deterministic_algorithms(True)`.
"""

from typing import Any

import torch
from torch import Tensor

from sieveops import _autograd
from sieveops._data import checks as check
from sieveops._ops import attention_target as _target

__all__ = ["attention_target", "indexer_loss", "indexer_scores", "sparse_attention"]


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    counts: Tensor | None = None,
    sink: Tensor | None = None,
    value_dim: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`sieveops.sparse_attention` over the rows of `kv`, bit for bit, with gradients for q, kv and sink.

    Returns `out [T, H, value_dim]`, and then fp32 `lse [T, H]` if asked. Gradients flow through both.
    """
    out, lse = _autograd.SparseAttention.apply(
        _autocast(q), _autocast(kv), sink, indices, counts, scale, value_dim, deterministic, backend
    )
    return (out, lse) if return_lse else out


def indexer_scores(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    indices: Tensor,
    *,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`sum_h weights[t, h] * relu(q[t, h] . keys[indices[t, j]])` as fp32 `[T, K]`, and -inf where an index is ignored.

    Gradients go to q, weights and keys.
    """
    return _autograd.IndexerScores.apply(_autocast(q), weights, _autocast(keys), indices, deterministic, backend)


def attention_target(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, lse: Tensor, *, backend: str | None = None
) -> Tensor:
    """`sum_h exp(scale * q[t, h] . kv[indices[t, j]] - lse[t, h])` as fp32 `[T, K]`, with no gradient.

    It is 0 where an index is ignored, and in a row whose lse is -inf. It is not normalised, so that tensor-parallel
    ranks can add theirs.
    """
    with torch.no_grad():
        return _target.attention_target(_autocast(q), _autocast(kv), indices, scale, lse, backend=backend)


def indexer_loss(scores: Tensor, target: Tensor) -> Tensor:
    """Each row's KL divergence of `softmax(scores)` from the normalised target, as fp32 `[T]`.

    Both are `[T, K]`. Columns that score -inf take no part, and a row with no other target gives 0. The target gets no
    gradient.
    """
    with torch.no_grad():
        check.shaped("target", target, check.tensor("scores", scores, "TK", check.FLOATS), check.FLOATS, scores.device)
    is_ignored = scores == -torch.inf
    mass = torch.where(is_ignored, 0, target.detach().float())
    total = mass.sum(1, keepdim=True)
    is_empty = total == 0
    wanted = mass / torch.where(is_empty, 1, total)
    predicted = torch.where(is_empty, 0, scores.float()).log_softmax(1)
    return (torch.xlogy(wanted, wanted) - wanted * torch.where(is_ignored, 0, predicted)).sum(1)


def _autocast(tensor: Tensor) -> Tensor:
    """What is not a float tensor is left for the op's own error."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in check.FLOATS or tensor.is_meta:
        return tensor
    device_type = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else tensor
