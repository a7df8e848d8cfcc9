"""The training ops, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._ops.attention_target import AttentionTargetCall
from sieveops._ops.indexer_scores import IndexerScoresCall
from sieveops._ops.indexer_scores_backward import IndexerScoresBackwardCall
from sieveops._ops.sparse_attention_backward import SparseAttentionBackwardCall
from sieveops.backends.torch import limits

_BYTES_PER_ELEMENT = 40  # of temporaries, for each channel and each head of a pick


def add_rows(total: Tensor, indices: Tensor, rows: Tensor, deterministic: bool) -> None:
    """Adds fp32 `rows [N, D]` into `total` at `indices [N]`. A row whose index lies outside must be zeros."""
    # Those are spread over the total, as the sorted form adds equal indices one after another.
    spare = torch.arange(len(indices), dtype=torch.int32, device=indices.device) % len(total)
    targets = torch.where((indices >= 0) & (indices < len(total)), indices, spare)
    if deterministic and total.is_cuda:
        total.index_put_((targets,), rows, accumulate=True)  # it sorts, where `index_add_` uses atomics
    else:
        total.index_add_(0, targets, rows)


class _Picks:
    """A run of rows with their keys, which are zeros where `valid [rows, 1, K]` is false, and the `dots` of both."""

    def __init__(self, rows: slice, q: Tensor, keys: Tensor, indices: Tensor, counts: Tensor | None) -> None:
        dtype, indices = limits.matmul_dtype(q.device), indices[rows]
        valid = (indices >= 0) & (indices < len(keys))
        if counts is not None:
            valid &= torch.arange(indices.shape[1], dtype=torch.int32, device=q.device) < counts[rows, None]
        source = keys if len(keys) else keys.new_zeros(1, keys.shape[1])
        gathered = source.index_select(0, torch.where(valid, indices, 0).flatten()).view(*indices.shape, keys.shape[1])
        self.rows, self.valid, self._indices = rows, valid[:, None], torch.where(valid, indices, -1)
        self.q, self.keys = q[rows].to(dtype), torch.where(valid[..., None], gathered, 0).to(dtype)
        self.dots = self.q @ self.keys.mT

    def add_to(self, total: Tensor, gradients: Tensor, deterministic: bool) -> None:
        if len(total) and gradients.numel():
            rows = torch.where(self.valid.mT, gradients.float(), 0).flatten(0, 1)
            add_rows(total, self._indices.flatten(), rows, deterministic)


def _runs_of_picks(q: Tensor, keys: Tensor, indices: Tensor, counts: Tensor | None = None) -> Iterator[_Picks]:
    num_rows, heads, dim = q.shape
    row_bytes = (indices.shape[1] * (heads + dim) + heads * dim) * _BYTES_PER_ELEMENT
    return (_Picks(rows, q, keys, indices, counts) for rows in runs(num_rows, limits.fitting(row_bytes, q.device)))


def _softmax(picks: _Picks, scale: float, lse: Tensor) -> Tensor:
    return torch.where(picks.valid & (lse != -torch.inf), (picks.dots * scale - lse).exp(), 0)


def attention_target(call: AttentionTargetCall) -> None:
    for picks in _runs_of_picks(call.q, call.kv, call.indices):
        call.out[picks.rows] = _softmax(picks, call.scale, call.lse[picks.rows, :, None]).sum(1)


def indexer_scores(call: IndexerScoresCall) -> None:
    for picks in _runs_of_picks(call.q, call.keys, call.indices):
        scores = (picks.dots.relu() * call.weights[picks.rows, :, None]).sum(1)
        call.out[picks.rows] = torch.where(picks.valid[:, 0], scores, -torch.inf)


def sparse_attention_backward(call: SparseAttentionBackwardCall) -> None:
    value_dim = call.output.shape[2]
    call.out_kv.zero_()
    for picks in _runs_of_picks(call.q, call.kv, call.indices, call.counts):
        rows, lse = picks.rows, call.lse[picks.rows, :, None]
        grad_output = call.grad_output[rows].to(picks.q.dtype)
        delta = (grad_output * call.output[rows]).sum(2, keepdim=True)
        weights = among_keys = _softmax(picks, call.scale, lse)
        if call.sink is not None:
            weights = torch.where(lse != -torch.inf, among_keys * torch.sigmoid(lse - call.sink[:, None]), 0)
        grad_scores = weights * (grad_output @ picks.keys[..., :value_dim].mT - delta)
        if call.grad_lse is not None:
            grad_scores += among_keys * call.grad_lse[rows, :, None]
        grad_dots = torch.where(picks.valid, grad_scores * call.scale, 0)
        call.out[rows], call.out_delta[rows] = grad_dots @ picks.keys, delta[..., 0]
        grad_keys = grad_dots.mT @ picks.q
        grad_keys[..., :value_dim] += weights.mT @ grad_output
        picks.add_to(call.out_kv, grad_keys, call.deterministic)


def indexer_scores_backward(call: IndexerScoresBackwardCall) -> None:
    call.out_keys.zero_()
    for picks in _runs_of_picks(call.q, call.keys, call.indices):
        rows = picks.rows
        passed = torch.where(picks.valid & (picks.dots > 0), call.grad_scores[rows, None].to(picks.q.dtype), 0)
        grad_dots = passed * call.weights[rows, :, None]
        call.out[rows], call.out_weights[rows] = grad_dots @ picks.keys, (passed * picks.dots).sum(2)
        picks.add_to(call.out_keys, grad_dots.mT @ picks.q, call.deterministic)
