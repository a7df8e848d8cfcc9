"""`dcp.sparse_attention`: every rank attends to the chosen tokens that it owns, and one collective merges them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sieveops import ops
from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.cache import PagedCache
from sieveops._data.key_source import KeySource
from sieveops._dcp.group import all_gather, all_to_all, check_group
from sieveops._dcp.shard import Shard
from sieveops._ops.sparse_attention import SPARSE_ATTENTION, SparseAttentionCall

_LAYOUTS = ("replicated", "heads")
_ALIGNMENT = 16


def sparse_attention(
    q: Tensor,
    cache: PagedCache,
    positions: Tensor | None,
    scale: float,
    batch: Batch,
    shard: Shard,
    *,
    group: "dist.ProcessGroup | None" = None,
    q_layout: str = "replicated",
    out_layout: str = "replicated",
    sink: Tensor | None = None,
    return_lse: bool = False,
    q_rope: Tensor | None = None,
    counts: Tensor | None = None,
    extra_cache: PagedCache | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    extra_batch: Batch | None = None,
    value_dim: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """`sieveops.sparse_attention` over a sharded cache. Arguments not listed here mean what they do there.

    Args:
        cache: this rank's tokens, at their local positions. An `extra_cache` is sharded in the same way.
        positions: global `[T, K]`, the same on every rank, or None for all that a row sees.
        batch: global lengths and `max_length`, with this rank's block table.
        q_layout: "replicated" if q has all heads, or "heads" if it has this rank's equal share, in rank order. Shares
            are all-gathered first.
        out_layout: the same for the results. "heads" merges with an all-to-all, "replicated" with an all-gather.
        sink: covers the heads of the output.
    """
    check_group(shard, group)
    for name, layout in (("q_layout", q_layout), ("out_layout", out_layout)):
        if layout not in _LAYOUTS:
            raise ValueError(f"{name} must be 'replicated' or 'heads', got {layout!r}")

    # Everything is checked before the first collective, so that a refused call leaves the group in step.
    call = SparseAttentionCall(
        q=q,
        cache=cache,
        indices=positions,
        scale=scale,
        batch=batch,
        q_rope=q_rope,
        counts=counts,
        extra_cache=extra_cache,
        extra_indices=extra_indices,
        extra_counts=extra_counts,
        extra_batch=extra_batch,
        value_dim=value_dim,  # type: ignore[arg-type]
    )
    SPARSE_ATTENTION.check(call)
    rows, heads, _ = q.shape
    for name, source in zip(("batch", "extra_batch"), call.sources, strict=False):
        check_batch(name, source.batch, rows, q.device)  # type: ignore[arg-type]
    if q_layout == "heads":
        heads *= shard.world_size
    if out_layout == "heads":
        if heads % shard.world_size:
            raise ValueError(f"out_layout='heads' needs a multiple of {shard.world_size} heads, got {heads}")
        heads //= shard.world_size
    if sink is not None:
        check.shaped("sink", sink, (heads,), check.FLOATS, q.device)
    if out is not None:
        check.output(out, (rows, heads, call.value_dim), q.dtype, q.device)

    q_rope = call.q_rope
    if q_layout == "heads":
        q, q_rope = all_gather(head_major(q, q_rope), shard, group).flatten(0, 1).transpose(0, 1), None
    packet = Packet(rows, call.value_dim, q.dtype)
    sent = attend_locally(packet, q, q_rope, call.scale, shard, call.sources, batch_invariant, backend)
    exchange = all_to_all if out_layout == "heads" else all_gather
    merged = ops.merge_partials(*packet.views(exchange(sent, shard, group)), sink=sink, out=out, backend=backend)
    return merged if return_lse else merged[0]


def _owned_by(shard: Shard, source: KeySource, rows: int, backend: str | None) -> KeySource:
    """One rank's part in local terms. Its indices come first in each row, so work follows their counts."""
    cache, indices, counts, batch = source
    assert batch is not None
    batch = shard.local_batch(batch, rows, backend=backend)
    if indices is None:
        return KeySource(cache, None, None if counts is None else shard.local_lengths(counts), batch)
    if counts is not None:
        indices = torch.where(torch.arange(indices.shape[1], device=indices.device) < counts[:, None], indices, -1)
    return KeySource(cache, *shard.localize(indices, backend=backend), batch)


@dataclass(slots=True)
class Packet:
    """How one head's partial result travels: its `[T, value_dim]` outputs, then its `[T]` lse, as int32 words.

    With heads outermost, attention writes straight into the buffer that is sent, and either collective can split it.
    """

    rows: int
    value_dim: int
    dtype: torch.dtype

    def allocate(self, heads: int, device: torch.device) -> Tensor:
        return torch.empty((heads, self._out_words + _words(4 * self.rows)), dtype=torch.int32, device=device)

    def views(self, packets: Tensor) -> tuple[Tensor, Tensor]:
        """`[..., H, words]` as outputs `[..., T, H, value_dim]` and lses `[..., T, H]`."""
        outs = packets.view(self.dtype)[..., : self.rows * self.value_dim].unflatten(-1, (self.rows, self.value_dim))
        lses = packets.view(torch.float32)[..., self._out_words : self._out_words + self.rows]
        return outs.transpose(-2, -3), lses.transpose(-1, -2)

    @property
    def _out_words(self) -> int:
        return _words(max(self.rows, 1) * self.value_dim * self.dtype.itemsize)


def head_major(q: Tensor, q_rope: Tensor | None) -> Tensor:
    """Whole queries as `[H, T, dim]`, so that gathered shares need no second copy."""
    if q_rope is None:
        return q.transpose(0, 1).contiguous()
    whole = q.new_empty((q.shape[1], q.shape[0], q.shape[2] + q_rope.shape[2]))
    return torch.cat((q.transpose(0, 1), q_rope.transpose(0, 1)), 2, out=whole)  # `out=` is beyond autocast


def attend_locally(
    packet: Packet,
    q: Tensor,
    q_rope: Tensor | None,
    scale: float,
    shard: Shard,
    sources: Sequence[KeySource],
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """This rank's partial result for every head, without the sink, as packets `[H, words]`."""
    rows, heads, _ = q.shape
    keys, *others = (_owned_by(shard, source, rows, backend) for source in sources)
    extra = others[0] if others else None
    sent = packet.allocate(heads, q.device)
    out, lse = packet.views(sent)
    call = SparseAttentionCall(
        q=q,
        cache=keys.cache,
        indices=keys.indices,
        scale=scale,
        batch=keys.batch,
        q_rope=q_rope,
        counts=keys.counts,
        extra_cache=extra.cache if extra else None,
        extra_indices=extra.indices if extra else None,
        extra_counts=extra.counts if extra else None,
        extra_batch=extra.batch if extra else None,
        value_dim=packet.value_dim,
        batch_invariant=batch_invariant,
        return_lse=True,
        out=out,
        is_partial=True,
    )
    SPARSE_ATTENTION(call, backend)
    assert call.out_lse is not None
    lse.copy_(call.out_lse)
    return sent


def _words(num_bytes: int) -> int:
    return (num_bytes + _ALIGNMENT - 1) // _ALIGNMENT * (_ALIGNMENT // 4)
