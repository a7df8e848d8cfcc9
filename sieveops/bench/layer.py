"""The "layer" rows: all that a DeepSeek V3.2 layer does between its projections and the indexer, in five launches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops._data.formats import find_format
from sieveops.bench.case import INDEX_DIM, Case
from sieveops.conformance import compare

_QUERY_RANK, _LATENT, _ROPE, _UNROTATED = 1536, 512, 64, 128
_EVERY_ROW = slice(None)


@dataclass
class Layer:
    """One layer's weights and caches, and its projections' results as an engine's fused matrices hold them."""

    latents: Tensor  # the query's, and then the cache row
    q: Tensor
    index_q: Tensor
    key_and_weights: Tensor
    norms: tuple[so.Norm, so.Norm, so.Norm]
    table: Tensor
    positions: Tensor
    slots: Tensor
    cache: so.PagedCache
    index_cache: so.PagedCache

    def calls(self, rows: Any = _EVERY_ROW) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]]:
        """Each op with its arguments and keywords, for all rows or some."""
        (query_norm, row_norm, key_norm), positions, slots = self.norms, self.positions[rows], self.slots[rows]
        query_latent, row = self.latents[rows].tensor_split([_QUERY_RANK], 1)
        key, weights = self.key_and_weights[rows].tensor_split([INDEX_DIM], 1)
        rotary = so.Rotary(self.table, positions)
        of_index = {"rotary": so.Rotary(self.table, positions, offset=0, interleaved=False), "hadamard": True}
        yield so.transform, (query_latent,), {"norm": query_norm}
        yield so.store, (self.cache, row, slots), {"norm": row_norm, "rotary": rotary}
        yield so.store, (self.index_cache, key, slots), {"norm": key_norm, **of_index}
        yield so.transform, (self.q[rows][..., _UNROTATED:],), {"rotary": rotary}
        yield so.quantize_query, (self.index_q[rows], weights), of_index

    def run(self, backend: str | None, call: Callable[..., Any] | None = None) -> tuple[Any, ...]:
        """Runs the ops, or hands each with its arguments to `call`."""
        return tuple(
            op(*args, **keywords, backend=backend) if call is None else call(op, *args, **keywords, backend=backend)
            for op, args, keywords in self.calls()
        )

    def verify(self, results: tuple[Any, ...], rows: list[int]) -> None:
        for (op, args, keywords), result in zip(self.calls(rows), results, strict=True):
            if op is so.store:
                compare.stored(*args, **keywords)
            elif op is so.transform:
                compare.verify(op, result[rows], *args, **keywords)
            else:
                q, weights = result
                compare.verify(op, (q.view(torch.uint8)[rows].view(q.dtype), weights[rows]), *args, **keywords)


def make_layers(case: Case, count: int, device: torch.device) -> Iterator[Layer]:
    """They share only the rotary table. Each request's rows begin at a random position, on pages of their own."""

    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    angles = normal(case.context, _ROPE // 2, dtype=torch.float32)
    table, steps = torch.cat([angles.cos(), angles.sin()], 1), torch.arange(case.rows_each, device=device)
    pages = case.batch * math.ceil(case.rows_each / case.page_size)
    for _ in range(count):
        block_table = torch.randperm(pages, device=device).view(case.batch, -1)
        firsts = torch.randint(case.context - case.rows_each + 1, (case.batch, 1), device=device)
        key_norm = so.Norm(*normal(2, INDEX_DIM, dtype=torch.float32), center=True)
        yield Layer(
            latents=normal(case.rows, _QUERY_RANK + _LATENT + _ROPE),
            q=normal(case.rows, case.heads, _UNROTATED + _ROPE),
            index_q=normal(case.rows, case.index_heads, INDEX_DIM),
            key_and_weights=normal(case.rows, INDEX_DIM + case.index_heads),
            norms=(so.Norm(normal(_QUERY_RANK)), so.Norm(normal(_LATENT)), key_norm),
            table=table,
            positions=(firsts + steps).flatten(),
            slots=(block_table[:, steps // case.page_size] * case.page_size + steps % case.page_size).flatten(),
            cache=so.PagedCache.zeros(case.format, pages, case.page_size, dim=_LATENT + _ROPE, device=device),
            index_cache=so.PagedCache.zeros(case.index_format, pages, case.page_size, dim=INDEX_DIM, device=device),
        )


def layer_bytes(case: Case) -> list[int]:
    """What each launch must read and write of its rows."""
    kv, index = find_format(case.format).layout(_LATENT + _ROPE), find_format(case.index_format).layout(INDEX_DIM)
    each_row = (
        4 * _QUERY_RANK,
        2 * kv.dim + kv.bytes_per_token,
        2 * index.dim + index.bytes_per_token,
        4 * case.heads * _ROPE,
        case.index_heads * (3 * INDEX_DIM + 6),
    )
    return [case.rows * each for each in each_row]
