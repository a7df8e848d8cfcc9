"""Pools groups of tokens, whichever steps those arrive in."""

from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops.integrations.vllm._pooled.caches import Cache
from sieveops.integrations.vllm._pooled.forward_pass import Pass


class Pooler:
    """Keeps recent tokens' values and gates by position, so that a rejected draft is simply overwritten.

    Where pools overlap, a token has two halves of each: the first for the next pool, and the second for its own.
    """

    def __init__(self, layer: Any, prefix: str, dim: int, ratio: int, pages_per_block: int, overlaps: bool) -> None:
        self._dim, self._ratio, self._halves = dim, ratio, 2 if overlaps else 1
        self._recent = Cache(
            layer,
            f"{prefix}.recent",
            "fp32",
            2 * self._halves * dim,
            window=self._halves * ratio,
            pages_per_block=pages_per_block,
            in_prefixes=overlaps,  # vLLM ends a reused prefix at the end of a pool
        )

    def keep(self, now: Pass, values: Tensor, gates: Tensor | None = None, norm: so.Norm | None = None) -> None:
        """Without `gates`, they follow the values in each row."""
        recent = now[self._recent]
        so.store(recent.cache, values, recent.slots, rope=gates, norm=norm)

    def close(self, now: Pass, bias: Tensor | None) -> Tensor:
        """A row in fp32 for each pool of `now.closed`. `bias` has a row for each token of a pool."""
        pages = now[self._recent].cache.planes[0]
        # vLLM puts other layers' pages between these. The table takes them in, and no index names them.
        size = (len(pages) - 1) * pages.stride(0) + pages[0].numel()
        table = pages.as_strided((size // self._dim, self._dim), (self._dim, 1))
        members = now.once_for(self._recent, "members", lambda: self._members(now))
        values, gates = table[: -self._halves], table[self._halves :]
        return so.pool(values, gates, members, bias=None if bias is None else bias.view(-1, self._dim))

    def _members(self, now: Pass) -> Tensor:
        """Each pool's rows in the table, in the order of the bias's halves. They are negative where there is none."""
        closed, (cache, _, step), halves = now.closed(self._recent, self._ratio), now[self._recent], self._halves
        members = torch.arange(halves * self._ratio, dtype=torch.int32, device=cache.device)
        half = members % halves
        positions = closed.starts[:, None] + (members // halves + (half + 1 - halves) * self._ratio)
        batch = so.Batch(closed.ends * self._ratio, step.ragged.block_table, cu_seqlens_q=closed.bounds)
        slots = so.to_slots(positions, batch, cache)
        token_rows, page_rows = 2 * halves, cache.planes[0].stride(0) // self._dim
        gap = page_rows - cache.page_size * token_rows
        return half.add(slots, alpha=token_rows).add_(slots // cache.page_size, alpha=gap)
