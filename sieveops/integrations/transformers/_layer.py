"""What every kind of layer does with its caches: store, pool, pick and attend.

Rows go through in chunks, so a long prefill needs little memory.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sieveops as so
from sieveops import train
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops.integrations.transformers._cache import PAGE_SIZE
from sieveops.integrations.transformers._gradients import Keys, pool, store, transform
from sieveops.integrations.transformers._heads import Heads, joined
from sieveops.integrations.transformers._modules import ByRows, takes_flat_rows
from sieveops.integrations.transformers._step import Chunk, Step

PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
FP8_FORMATS = {(512, 64): "fp8_ds_mla", (512, 0): "fp8_ds_mla_nope", (448, 64): "fp8_ds_v4"}  # by unrotated and rope
ALL = slice(None)


class Rotation(NamedTuple):
    """A model gives each token's own angles, so they form a table whose positions are the rows' numbers."""

    table: Tensor
    numbers: Tensor
    interleaved: bool = True
    offset: int | None = None

    def of(self, rows: slice, inverse: bool = False) -> so.Rotary:
        return so.Rotary(
            self.table, self.numbers[rows], offset=self.offset, interleaved=self.interleaved, inverse=inverse
        )


class Layer:
    """One attention module's work on one step's tokens."""

    def __init__(self, module: Any, hidden: Tensor, step: Step) -> None:
        self.module, self.hidden, self.step, self.rows = module, hidden, step, step.rows_on(hidden.device)
        self._paged = step.layer(module.layer_idx)

    def rotation(self, cos: Tensor, sin: Tensor) -> Rotation:
        """From one angle for each pair, as `[1 or requests, n, pairs]`."""
        table = torch.cat([each.expand(self.rows.requests, -1, -1) for each in (cos, sin)], -1).flatten(0, 1)
        return Rotation(table, self.rows.numbers[: len(table)])

    def latent_format(self, unrotated: int, rope: int) -> str:
        plain, widths = PLAIN_FORMATS[self.hidden.dtype], (unrotated, rope)
        preferred = _preferred_format(self.hidden.device, "kv")
        if unrotated == 512 and widths in FP8_FORMATS and preferred.endswith("_split"):
            return preferred if self.step.fp8 else plain if plain == "fp32" else f"{plain}_split"
        return FP8_FORMATS.get(widths, plain) if self.step.fp8 else plain

    def cache(self, name: str, format: str, width: int, pool_size: int = 1) -> so.PagedCache:
        dim, pages = FORMATS[format].dim_for(width), self.rows.num_pages(pool_size)
        return self._paged.reserve(name, format, dim, pages, self.rows.requests, self.hidden.device)

    def index_cache(self, dim: int, pool_size: int = 1) -> so.PagedCache:
        quantized = _preferred_format(self.hidden.device, "index") if dim == 128 else "fp8_index"
        return self.cache("index", quantized if self.step.fp8 else PLAIN_FORMATS[self.hidden.dtype], dim, pool_size)

    def window_cache(self, new: Tensor, size: int, format: str) -> Keys:
        """A cache for this step alone, of the flat rows `new` and those before them, which `rows.windows` reads."""
        rows = self.step.with_recent(self.module.layer_idx, "window", self.by_request(new), size - 1)
        pages, dim = (len(rows) + PAGE_SIZE - 1) // PAGE_SIZE, FORMATS[format].dim_for(rows.shape[1])
        cache = so.PagedCache.zeros(format, pages, PAGE_SIZE, dim=dim, device=rows.device)
        return store(cache, rows, torch.arange(len(rows), dtype=torch.int32, device=rows.device))

    def pool(self, name: str, values: Tensor, gates: Tensor, bias: Tensor, dim: int) -> Tensor:
        """`[requests, pools, dim]` for `rows.pools`.

        Values twice as wide overlap: a pool takes the first halves from the tokens before its own.
        """
        size, spans = len(bias), values.shape[2] // dim
        parts = torch.cat((values, gates.to(values.dtype)), 2)
        parts = self.step.with_recent(self.module.layer_idx, name, parts, spans * size - 1).reshape(-1, dim)
        bias = bias.unflatten(1, (spans, dim)).transpose(0, 1).flatten(0, 1)
        return self.by_request(pool(parts[:-spans], parts[spans:], self.rows.members(size, spans), bias))

    def indexing(self) -> AbstractContextManager[Any]:
        """For an indexer's work, which is frozen unless its loss is wanted. Detach its inputs too."""
        if self.step.trains_indexers:
            self.step.require_graph("the indexer")
        return torch.set_grad_enabled(self.step.trains_indexers)

    def pick(
        self, queries: ByRows, weights: Tensor, keys: Keys, k: int, rotation: Rotation | None, pool_size: int = 1
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's k best index keys, and their scores for the loss. The queries are yet to be rotated."""
        cache, weights, picks, scores = keys.cache, weights.flatten(0, 1), [], []
        scale, key_rows = (cache.dim * weights.shape[1]) ** -0.5, keys.rows() if self.step.trains_indexers else None
        for chunk, batch in zip(self.rows.chunks, self.rows.batches(pool_size), strict=True):
            q, own = queries(chunk.rows).reshape(-1, weights.shape[1], cache.dim), weights[chunk.rows]
            rotary = None if rotation is None else rotation.of(chunk.rows)
            with torch.no_grad():
                scoring = _scoring(q, own, scale, rotary, cache.layout.query_dtype)
                picks.append(so.indexer_topk(*scoring, cache, batch, k))
            if key_rows is not None:
                slots = so.to_slots(picks[-1], batch, cache)
                scores.append(train.indexer_scores(*_scoring(q, own, scale, rotary), key_rows.to(q.dtype), slots))
        return joined(picks), joined(scores) if scores else None

    def output(
        self, heads: Heads, attend: Callable[[Chunk], Tensor], project: Callable[..., Tensor], *modules: nn.Module
    ) -> Tensor:
        """Takes each chunk's `[rows, heads * dim]` from `attend` through `project`, which calls `modules`."""
        if all(takes_flat_rows(module) for module in modules):
            out = self.by_request(joined([project(attend(chunk)) for chunk in self.rows.chunks]))
        else:
            out = project(self.by_request(joined([attend(chunk) for chunk in self.rows.chunks])))
        if heads.losses:
            self.step.add_loss(torch.stack(heads.losses).sum())
        return out

    def by_request(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.rows.requests, -1))


def _scoring(
    q: Tensor, weights: Tensor, scale: float, rotary: so.Rotary | None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """An indexer's queries and weights, for keys of that dtype."""
    if dtype in (E4M3, torch.int8):
        return so.quantize_query(q, weights, scale=scale, dtype=dtype, rotary=rotary)
    return q if rotary is None else transform(q, rotary=rotary), weights.float() * scale


@torch.compiler.assume_constant_result
def _preferred_format(device: torch.device, role: str) -> str:
    return str(getattr(so.preferred_formats(device), role))
