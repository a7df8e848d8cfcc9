"""Ties the training ops' forwards to their backwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache
from sieveops._data.elements import ELEMENT_OF_DTYPE
from sieveops._dispatch.overrides import scoped
from sieveops._ops.indexer_scores import indexer_scores
from sieveops._ops.indexer_scores_backward import indexer_scores_backward
from sieveops._ops.picked import check_picked
from sieveops._ops.sparse_attention import sparse_attention
from sieveops._ops.sparse_attention_backward import sparse_attention_backward


def remember_options(ctx: Any, deterministic: bool, backend: str | None) -> None:
    """The backward runs later and on another thread, where a `use_backend` block no longer holds."""
    ctx.deterministic, ctx.backend = deterministic, backend
    ctx.scope = () if torch.compiler.is_compiling() else scoped.get()


def refuse_second_derivative() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError("sieveops.train has no second derivatives: call backward without create_graph=True")


@contextmanager
def _as_in_forward(ctx: Any) -> Iterator[dict[str, Any]]:
    """Gives the keywords of a backward op."""
    options = {
        "deterministic": ctx.deterministic or torch.are_deterministic_algorithms_enabled(),
        "backend": ctx.backend,
    }
    if torch.compiler.is_compiling():
        yield options
        return
    refuse_second_derivative()
    token = scoped.set(ctx.scope)
    try:
        yield options
    finally:
        scoped.reset(token)


def attention_gradients(
    ctx: Any,
    q: Tensor,
    kv: Tensor,
    sink: Tensor | None,
    indices: Tensor,
    counts: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Those of q, of kv in fp32, and of the sink. `ctx` holds the scale and what `remember_options` gave it."""
    with _as_in_forward(ctx) as options:
        grad_q, grad_kv, delta = sparse_attention_backward(
            q, kv, indices, ctx.scale, out, lse, grad_out, counts=counts, sink=sink, grad_lse=grad_lse, **options
        )
    if sink is None:
        return grad_q, grad_kv, None
    beside_keys = torch.sigmoid(sink.float() - lse) * delta
    return grad_q, grad_kv, -torch.where(lse == -torch.inf, 0, beside_keys).sum(0).to(sink.dtype)


class SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        sink: Tensor | None,
        indices: Tensor,
        counts: Tensor | None,
        scale: float,
        value_dim: int | None,
        deterministic: bool,
        backend: str | None,
    ) -> tuple[Tensor, Tensor]:
        check_picked(q, "kv", kv, indices)
        cache = PagedCache.wrap(ELEMENT_OF_DTYPE[kv.dtype].name, kv)
        out, lse = sparse_attention(
            q,
            cache,
            indices,
            scale,
            batch=None,
            counts=counts,
            sink=sink,
            value_dim=value_dim,
            return_lse=True,
            backend=backend,
        )
        ctx.save_for_backward(q, kv, sink, indices, counts, out, lse)
        ctx.scale = scale
        remember_options(ctx, deterministic, backend)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, sink, indices, counts, out, lse = ctx.saved_tensors
        grad_q, grad_kv, grad_sink = attention_gradients(
            ctx, q, kv, sink, indices, counts, out, lse, grad_out, grad_lse
        )
        return grad_q, grad_kv.to(kv.dtype), grad_sink, None, None, None, None, None, None


class IndexerScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, weights: Tensor, keys: Tensor, indices: Tensor, deterministic: bool, backend: str | None
    ) -> Tensor:
        scores = indexer_scores(q, weights, keys, indices, backend=backend)
        ctx.save_for_backward(q, weights, keys, indices)
        remember_options(ctx, deterministic, backend)
        return scores

    @staticmethod
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        q, weights, keys, indices = ctx.saved_tensors
        with _as_in_forward(ctx) as options:
            grad_q, grad_weights, grad_keys = indexer_scores_backward(q, weights, keys, indices, grad_scores, **options)
        return grad_q, grad_weights.to(weights.dtype), grad_keys.to(keys.dtype), None, None, None
