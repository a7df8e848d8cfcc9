"""One forward pass: what it does with each cache, and the index arithmetic that its layers share."""

from collections.abc import Callable, Hashable
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context

import sieveops as so
from sieveops.integrations.vllm._layer import Stored
from sieveops.integrations.vllm._pooled.caches import Cache
from sieveops.integrations.vllm._step import Step, make_step

_Result = TypeVar("_Result")


class Closed(NamedTuple):
    """The pools that a pass finishes, in the order of their requests, and then some padding."""

    ends: Tensor  # how many pools the request has with this one; 0 for padding
    starts: Tensor  # the position of its first token
    bounds: Tensor  # the pools' `cu_seqlens_q`


class Pass:
    """What it works out depends on the batch's shape, so only code outside piecewise graphs may use that."""

    def __init__(self, num_rows: int, bind: Callable[[Cache], Stored]) -> None:
        self.num_rows, self._bind, self._known = num_rows, bind, dict[Hashable, Any]()
        self.candidates: Tensor | None = None  # the blocks that V4.1's later indexers pick within

    def __getitem__(self, cache: Cache) -> Stored:
        return self.once(cache.prefix, lambda: self._bind(cache))

    def once(self, key: Hashable, work_out: Callable[[], _Result]) -> _Result:
        if key not in self._known:
            self._known[key] = work_out()
        result: _Result = self._known[key]
        return result

    def once_for(self, cache: Cache, name: str, work_out: Callable[[], _Result]) -> _Result:
        """vLLM gives one step to all the caches that have the same block table and the same shape of page."""
        return self.once((name, id(self[cache].step)), work_out)

    def batch(self, cache: Cache) -> so.Batch:
        return self.once_for(cache, "batch", lambda: pooled(self[cache].step.batch_for(self.num_rows), cache.ratio))

    def closed(self, cache: Cache, ratio: int) -> Closed:
        return self.once(("closed", ratio), lambda: _closed(self[cache].step.ragged, self.num_rows, ratio))

    def closed_slots(self, cache: Cache) -> Tensor:
        """Where a cache of pools keeps those that this pass finishes."""

        def work_out() -> Tensor:
            closed, stored = self.closed(cache, cache.ratio), self[cache]
            batch = so.Batch(closed.ends, stored.step.ragged.block_table, cu_seqlens_q=closed.bounds)
            slots = so.to_slots(closed.ends[:, None] - 1, batch, stored.cache)[:, 0]
            # vLLM's dummy steps put every request on page 0, which other caches read as theirs and must find empty.
            return slots.masked_fill_(slots < stored.cache.page_size, -1)

        return self.once_for(cache, "closed slots", work_out)


def pooled(tokens: so.Batch, ratio: int) -> so.Batch:
    """The same causal batch over pools of `ratio` tokens."""
    assert tokens.max_length is not None
    lengths, table, bounds, longest = (
        tokens.lengths,
        tokens.block_table,
        tokens.cu_seqlens_q,
        tokens.max_length // ratio,
    )
    return so.Batch.causal(lengths, table, cu_seqlens_q=bounds, compress_ratio=ratio, max_length=longest)


def _closed(tokens: so.Batch, num_rows: int, ratio: int) -> Closed:
    assert tokens.cu_seqlens_q is not None
    after, before = tokens.lengths // ratio, (tokens.lengths - tokens.cu_seqlens_q.diff()) // ratio
    bounds = torch.nn.functional.pad((after - before).cumsum(0, dtype=torch.int32), (1, 0))
    most = min(num_rows, num_rows // ratio + tokens.num_requests)
    ends = so.Batch.causal(after, None, cu_seqlens_q=bounds).row_lengths(most)
    return Closed(ends, (ends - 1) * ratio, bounds)


def current_pass(config: VllmConfig, rows: Tensor) -> Pass:
    """It is kept in the forward context, as vLLM may reuse a step's metadata for a capture or for another draft."""
    context = get_forward_context()

    def bind(cache: Cache) -> Stored:
        pages = so.PagedCache.wrap(cache.format, cache.kv_cache)
        return Stored(pages, context.slot_mapping[cache.prefix], context.attn_metadata[cache.prefix].step)

    kept: dict[str, Pass] = context.additional_kwargs
    if "sieveops" not in kept:
        if context.attn_metadata is None:
            # vLLM is measuring the memory that a step needs, before there is a cache. It must see our largest one.
            longest = config.model_config.max_model_len
            kept["sieveops"] = empty_pass(empty_step(config, rows.device, 1, len(rows), len(rows), longest))
        else:
            kept["sieveops"] = Pass(len(rows), bind)
    return kept["sieveops"]


def empty_step(
    config: VllmConfig, device: torch.device, num_requests: int, num_tokens: int, max_query_len: int, max_seq_len: int
) -> Step:
    """A step of this shape in which no row sees anything."""
    zeros, pages = partial(torch.zeros, dtype=torch.int32, device=device), config.model_config.max_model_len
    tensors = zeros(num_requests), zeros(pages).expand(num_requests, -1), zeros(num_requests + 1)  # for any page size
    return make_step(config, *tensors, num_tokens=num_tokens, max_query_len=max_query_len, max_seq_len=max_seq_len)


def empty_pass(step: Step) -> Pass:
    """A pass on caches of its own, in which nothing is stored."""
    slots = step.ragged.lengths.new_full((step.num_tokens,), -1, dtype=torch.int64)

    def bind(cache: Cache) -> Stored:
        return Stored(so.PagedCache(cache.format, cache.stand_in(slots.device)), slots, copy(step))

    return Pass(step.num_tokens, bind)
