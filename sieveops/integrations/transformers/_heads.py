"""`sparse_attention` over a layer's caches as serving calls it, with the training ops' backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sieveops as so
from sieveops import train
from sieveops._autograd import attention_gradients, remember_options
from sieveops.integrations.transformers._gradients import Keys, needs_gradient
from sieveops.integrations.transformers._step import Chunk


class Picks(NamedTuple):
    """What each row attends to.

    Attributes:
        positions: None for all that it sees.
        scores: the indexer's, if it is being trained.
    """

    positions: Tensor | None = None
    scores: Tensor | None = None


class Source(NamedTuple):
    keys: Keys
    batches: list[so.Batch]  # for each chunk
    picks: Picks = Picks()
    span: int = 1  # the adjacent columns of the positions that one score stands for


class Heads:
    """Attends to one source, or to two in the same softmax, a chunk of rows at a time. Only the last may have scores.

    Attributes:
        losses: each chunk's indexer loss, summed over its rows.
    """

    def __init__(self, sources: list[Source], scale: float, sink: Tensor | None, value_dim: int) -> None:
        self._sources, self._scale, self._sink, self._value_dim = sources, scale, sink, value_dim
        self._kv: Tensor | None = None
        self.losses: list[Tensor] = []

    def attend(self, chunk: Chunk, q: Tensor, q_rope: Tensor | None = None, **promises: bool) -> Tensor:
        rows = chunk.rows
        (cache, indices, batch), *extra = reads = [
            (keys.cache, None if picks.positions is None else picks.positions[rows], batches[chunk.number])
            for keys, batches, picks, _ in self._sources
        ]
        keywords: dict[str, Any] = {"batch": batch, "q_rope": q_rope, "sink": self._sink, **promises}
        if extra:
            keywords["extra_cache"], keywords["extra_indices"], keywords["extra_batch"] = extra[0]

        def serve(return_lse: bool) -> Any:
            return so.sparse_attention(
                q, cache, indices, self._scale, value_dim=self._value_dim, return_lse=return_lse, **keywords
            )

        scores, span = self._sources[-1].picks.scores, self._sources[-1].span
        if scores is None and not needs_gradient(q, q_rope, self._sink, *(each.keys.tracked for each in self._sources)):
            return serve(False)  # type: ignore[no-any-return]

        if self._kv is None:
            self._kv = joined([each.keys.rows() for each in self._sources])
        whole, slots = joined([q] if q_rope is None else [q, q_rope.to(q.dtype)], 2), _slots(reads)
        out, lse = _Attention.apply(whole, self._kv, self._sink, joined(slots, 1), self._scale, serve)
        if scores is not None:
            width = scores.shape[1]
            with torch.no_grad():
                if self._sink is not None:
                    lse = torch.logaddexp(lse, self._sink.float())
                target = train.attention_target(whole, self._kv.to(q.dtype), slots[-1], self._scale, lse)
            target = target[:, : width * span].unflatten(1, (width, span)).sum(2)
            self.losses.append(train.indexer_loss(scores[rows], target).sum())
        return out  # type: ignore[no-any-return]


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _slots(reads: list[tuple[so.PagedCache, Tensor | None, so.Batch]]) -> list[Tensor]:
    """For each source, the rows that it gives, with the caches laid end to end."""
    found, first = [], 0
    for cache, positions, batch in reads:
        if positions is None:
            table = batch.block_table
            most = (batch.max_length or cache.num_slots) if table is None else table.shape[1] * cache.page_size
            positions = so.window_indices(batch.lengths, most)
        slots = so.to_slots(positions, batch, cache)
        found.append(torch.where(slots < 0, -1, slots + first) if first else slots)
        first += cache.num_slots
    return found


class _Attention(torch.autograd.Function):
    """`serve` attends to `kv[slots]` where they lie. Those come in fp32, so that the chunks' gradients add up in it."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, sink: Tensor | None, slots: Tensor, scale: float, serve: Callable[[bool], Any]
    ) -> tuple[Tensor, Tensor]:
        out, lse = serve(True)
        ctx.save_for_backward(q, kv, sink, slots, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.scale = scale
        remember_options(ctx, False, None)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, sink, slots, out, lse = ctx.saved_tensors
        return *attention_gradients(ctx, q, kv.to(q.dtype), sink, slots, None, out, lse, grad_out), None, None, None
