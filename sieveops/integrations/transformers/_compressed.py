"""DeepSeek V4's attention, on a module's own weights: a sliding window, and pooled rows in the same softmax."""

from typing import Any

from torch import Tensor

import sieveops as so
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
        format, pooled, picks = self.latent_format(dim - self._rope_dim, self._rope_dim), None, None
        if compressor is not None:
            size = require_unwrapped(compressor, "the compressor").compress_rate
            pooled = self.cache("latent", format, dim, size)
            self._compress(compressor, "latent", pooled)
            format, pools = pooled.format, self.rows.batches(size)
            if getattr(compressor, "indexer", None) is not None:
                picks = self._pick(require_unwrapped(compressor.indexer, "the indexer"))

        keys, norm = defer_norm(module.kv_norm, module.kv_proj(self.hidden))
        keys = so.transform(keys, norm=norm, rotary=self._rotation.of(ALL))
        window, windows = (
            self.window_cache(keys, module.sliding_window, format),
            self.rows.windows(module.sliding_window),
        )
        queries, query_norm = self._queries()

        def heads(chunk: Chunk) -> Tensor:
            rows = chunk.rows
            out = so.sparse_attention(
                so.transform(queries(rows).unflatten(1, (-1, dim)), norm=query_norm, rotary=self._rotation.of(rows)),
                window,
                None,
                module.scaling,
                batch=windows[chunk.number],
                sink=module.sinks,
                extra_cache=pooled,
                extra_indices=None if picks is None else picks[rows],
                extra_batch=None if pooled is None else pools[chunk.number],
                value_dim=dim,
            )
            return so.transform(out, rotary=self._rotation.of(rows, inverse=True)).flatten(1)

        def project(out: Tensor) -> Any:
            return module.o_b_proj(module.o_a_proj(out.unflatten(-1, (module.config.o_groups, -1))).flatten(-2))

        return self.output(heads, project, module.o_a_proj, module.o_b_proj), None

    def _queries(self) -> tuple[ByRows, so.Norm | None]:
        """With the norm that each head is still to get."""
        module, norm = self.module, as_norm(self.module.q_b_norm, self.hidden)
        if norm is not None:
            return by_rows(module.q_b_proj, self._query_input), norm
        q = module.q_b_proj(self._query_input).unflatten(2, (-1, module.head_dim))
        whole = module.q_b_norm(q.transpose(1, 2)).transpose(1, 2).flatten(2).flatten(0, 1)
        return lambda rows: whole[rows], None

    def _compress(self, owner: Any, name: str, cache: so.PagedCache) -> None:
        """Stores the pools that this step finishes, each rotated as its first token."""
        hidden, pools = self.hidden, self.rows.pools(owner.compress_rate)
        bias = parameter(owner, "position_bias", hidden)
        pooled = self.pool(name, owner.kv_proj(hidden), owner.gate_proj(hidden), bias, owner.head_dim)
        rotation = self.rotation(*owner.rotary_emb(pooled, position_ids=pools.starts, layer_type="compress"))
        rows, norm = defer_norm(owner.kv_norm, pooled)
        so.store(cache, rows, pools.slots, norm=norm, rotary=rotation.of(ALL))

    def _pick(self, indexer: Any) -> Tensor:
        hidden, size = self.hidden, indexer.compress_rate
        cache = self.index_cache(indexer.head_dim, size)
        self._compress(indexer, "index", cache)
        weights = require_unwrapped(indexer.scorer, "the indexer's scorer").weights_proj(hidden)
        rotation = self.rotation(*indexer.rotary_emb(hidden, position_ids=self._position_ids, layer_type="compress"))
        queries = by_rows(indexer.q_b_proj, self._query_input)
        return self.pick(queries, weights, cache, indexer.index_topk, rotation, size)
