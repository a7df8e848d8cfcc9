"""DeepSeek V4's attention, on a module's own weights: a sliding window, and pooled rows in the same softmax."""

from typing import Any

from torch import Tensor

import sieveops as so
from sieveops.integrations.transformers._gradients import Keys, store, transform
from sieveops.integrations.transformers._heads import Heads, Picks, Source
from sieveops.integrations.transformers._layer import ALL, Layer, Rotation
from sieveops.integrations.transformers._modules import (
    ByRows,
    apply_norm,
    as_norm,
    by_rows,
    defer_norm,
    parameter,
    require_unwrapped,
)
from sieveops.integrations.transformers._step import Chunk, Step


class CompressedLayer(Layer):
    def __init__(self, module: Any, hidden: Tensor, step: Step, angles: Any, position_ids: Tensor | None) -> None:
        super().__init__(module, hidden, step)
        self._rope_dim, self._position_ids = module.config.qk_rope_head_dim, position_ids
        self._rotation = self.rotation(*angles[module.rope_layer_type])
        self._query_input = apply_norm(module.q_a_norm, module.q_a_proj(hidden))

    def rotation(self, cos: Tensor, sin: Tensor) -> Rotation:
        if cos.shape[-1] == self._rope_dim:  # after transformers 5.17, each angle stands twice
            cos, sin = cos[..., ::2], sin[..., ::2]
        return super().rotation(cos, sin)

    def run(self, earlier_picks: None) -> tuple[Tensor, None]:
        module, compressor, dim = self.module, self.module.compressor, self.module.head_dim
        format, pools = self.latent_format(dim - self._rope_dim, self._rope_dim), []
        if compressor is not None:
            size, picks = require_unwrapped(compressor, "the compressor").compress_rate, Picks()
            pooled = self._compress(compressor, "latent", self.cache("latent", format, dim, size), self.hidden)
            if getattr(compressor, "indexer", None) is not None:
                with self.indexing():
                    picks = self._pick(require_unwrapped(compressor.indexer, "the indexer"))
            format, pools = pooled.cache.format, [Source(pooled, self.rows.batches(size), picks)]

        keys, norm = defer_norm(module.kv_norm, module.kv_proj(self.hidden))
        keys = transform(keys, norm=norm, rotary=self._rotation.of(ALL))
        window = Source(
            self.window_cache(keys, module.sliding_window, format), self.rows.windows(module.sliding_window)
        )
        heads = Heads([window, *pools], module.scaling, module.sinks, dim)
        queries, query_norm = self._queries()

        def attend(chunk: Chunk) -> Tensor:
            rows = chunk.rows
            q = transform(queries(rows).unflatten(1, (-1, dim)), norm=query_norm, rotary=self._rotation.of(rows))
            return transform(heads.attend(chunk, q), rotary=self._rotation.of(rows, inverse=True)).flatten(1)

        def project(out: Tensor) -> Any:
            return module.o_b_proj(module.o_a_proj(out.unflatten(-1, (module.config.o_groups, -1))).flatten(-2))

        return self.output(heads, attend, project, module.o_a_proj, module.o_b_proj), None

    def _queries(self) -> tuple[ByRows, so.Norm | None]:
        """With the norm that each head is still to get."""
        module, norm = self.module, as_norm(self.module.q_b_norm, self.hidden)
        if norm is not None:
            return by_rows(module.q_b_proj, self._query_input), norm
        q = module.q_b_proj(self._query_input).unflatten(2, (-1, module.head_dim))
        whole = module.q_b_norm(q.transpose(1, 2)).transpose(1, 2).flatten(2).flatten(0, 1)
        return lambda rows: whole[rows], None

    def _compress(self, owner: Any, name: str, cache: so.PagedCache, hidden: Tensor) -> Keys:
        """Stores the pools that this step finishes, each rotated as its first token."""
        pools = self.rows.pools(owner.compress_rate)
        bias = parameter(owner, "position_bias", hidden)
        pooled = self.pool(name, owner.kv_proj(hidden), owner.gate_proj(hidden), bias, owner.head_dim)
        rotation = self.rotation(*owner.rotary_emb(pooled, position_ids=pools.starts, layer_type="compress"))
        rows, norm = defer_norm(owner.kv_norm, pooled)
        return store(cache, rows, pools.slots, norm=norm, rotary=rotation.of(ALL))

    def _pick(self, indexer: Any) -> Picks:
        hidden, size = self.hidden.detach(), indexer.compress_rate
        keys = self._compress(indexer, "index", self.index_cache(indexer.head_dim, size), hidden)
        weights = require_unwrapped(indexer.scorer, "the indexer's scorer").weights_proj(hidden)
        rotation = self.rotation(*indexer.rotary_emb(hidden, position_ids=self._position_ids, layer_type="compress"))
        queries = by_rows(indexer.q_b_proj, self._query_input.detach())
        return Picks(*self.pick(queries, weights, keys, indexer.index_topk, rotation, size))
