"""Multi-head latent attention with an indexer, on a module's own weights. Keys and values stay latent."""

from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops.integrations.transformers._architectures import architecture_of, interleaves
from sieveops.integrations.transformers._expansion import Expansion
from sieveops.integrations.transformers._gradients import Keys, store, transform
from sieveops.integrations.transformers._heads import Heads, Picks, Source
from sieveops.integrations.transformers._layer import ALL, PLAIN_FORMATS, Layer, Rotation
from sieveops.integrations.transformers._modules import apply_norm, by_rows, defer_norm, parameter, require_unwrapped
from sieveops.integrations.transformers._step import Chunk, Step


class LatentLayer(Layer):
    def __init__(self, module: Any, hidden: Tensor, step: Step, angles: Any, position_ids: Tensor | None) -> None:
        super().__init__(module, hidden, step)
        self._traits, self._position_ids = architecture_of(module), position_ids
        self._window: int | None = getattr(module, "sliding_window", None)
        self._rotation: Rotation | None = None
        if pairs := module.qk_rope_head_dim // 2:
            rotation = self.rotation(angles[0][..., :pairs], angles[1][..., :pairs])
            self._rotation = Rotation(rotation.table, rotation.numbers, interleaves(module.config.model_type))
        self._query_input = self._index_input = hidden
        if self._traits.low_rank_query:
            compressed = module.q_a_proj(hidden)
            normed = apply_norm(module.q_a_layernorm, compressed)
            self._query_input = self._index_input = (
                normed * module.q_lora_scale if self._traits.scaled_ranks else normed
            )
            if self._traits.gate == self._traits.query:
                self._query_input = torch.cat((normed, compressed), -1)

    def run(self, earlier_picks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The layer's output, and the positions that its rows attended to; None for all that they see."""
        module, step = self.module, self.step
        if module.indexer is not None:
            with self.indexing():
                picks = self._pick()
            if picks.scores is not None and self._traits.hands_on_picks:
                step.share("scores", picks.scores)
        elif not self._traits.hands_on_picks:
            picks = Picks()
        elif earlier_picks is None:
            raise ValueError(f"layer {module.layer_idx} reuses an earlier layer's indices, but none gave it any")
        else:
            device = self.hidden.device  # an indexer learns from every layer that attends to its picks
            scores = step.shared(module.layer_idx, "scores").to(device) if step.trains_indexers else None
            picks = Picks(earlier_picks.flatten(0, 1).to(device), scores)
        return self._attend(picks), None if picks.positions is None else self.by_request(picks.positions)

    def _pick(self) -> Picks:
        traits, hidden = self._traits, self.hidden.detach()
        indexer = require_unwrapped(self.module.indexer, "the indexer")
        given = self._index_input.detach()
        if traits.index_query_norm:
            given = apply_norm(getattr(indexer, traits.index_query_norm), given)
        projected = by_rows(indexer.wq_b, given)

        def queries(rows: slice) -> Tensor:
            return self._scaled(indexer, projected(rows).unflatten(1, (-1, indexer.head_dim)), rows)

        weights = indexer.weights_proj(hidden.to(getattr(indexer.weights_proj, "weight", hidden).dtype))
        if traits.index_pooled:
            size, pools = indexer.index_kpool, self._store_pools(indexer, hidden)
            blocks, scores = self.pick(queries, weights, pools, indexer.index_topk // size, None, size)
            tail = bool(indexer.index_kpool_always_select_tail)
            return Picks(so.expand_blocks(blocks, size, self.rows.lengths.flatten(), tail=tail), scores)

        rotation = self._rotation
        if rotation is not None:
            interleaved = rotation.interleaved and traits.index_interleaved
            rotation = Rotation(rotation.table.detach(), rotation.numbers, interleaved, traits.index_rope_offset)
        cache, (keys, norm) = self.index_cache(indexer.head_dim), defer_norm(indexer.k_norm, indexer.wk(hidden))
        stored = store(cache, keys, self.rows.slots, norm=norm, rotary=None if rotation is None else rotation.of(ALL))
        return Picks(*self.pick(queries, weights, stored, indexer.index_topk, rotation))

    def _store_pools(self, indexer: Any, hidden: Tensor) -> Keys:
        size = indexer.index_kpool
        keys = apply_norm(indexer.k_norm, indexer.wk(hidden))
        gates = torch.nn.functional.linear(hidden, parameter(indexer, "index_kpool_compress_gate", hidden))
        pooled = self.pool("index", keys, gates, parameter(indexer, "index_kpool_compress_ape", hidden), keys.shape[2])
        return store(self.index_cache(indexer.head_dim, size), pooled.flatten(0, 1), self.rows.pools(size).slots)

    def _scaled(self, owner: Any, q: Tensor, rows: slice) -> Tensor:
        if self._traits.position_scaling is None:
            return q
        assert self._position_ids is not None
        scaling = require_unwrapped(getattr(owner, self._traits.position_scaling), self._traits.position_scaling)
        positions = self._position_ids.expand(self.rows.requests, -1).flatten()[rows]
        return scaling(q[None], positions[None], head_dim_first=False)[0]  # type: ignore[no-any-return]

    def _latents(self) -> Keys:
        """The cache that this layer attends to, with the step's tokens in it."""
        module, traits, is_rotated = self.module, self._traits, self._rotation is not None
        kind = "rotated latents" if is_rotated else "latents"
        if traits.shares_latents and module.is_kv_shared_layer:
            return self.step.shared(module.layer_idx, kind).to(self.hidden.device)  # type: ignore[no-any-return]

        widths = module.kv_lora_rank, module.qk_rope_head_dim
        latent, rope = module.kv_a_proj_with_mqa(self.hidden).split(widths, -1)
        if traits.scaled_ranks:
            latent, norm = apply_norm(module.kv_a_layernorm, latent).flatten(0, 1) * module.kv_lora_scale, None
        else:
            latent, norm = defer_norm(module.kv_a_layernorm, latent)
        if traits.rope_norm:
            rope = getattr(module, traits.rope_norm)(rope[:, None])[:, 0]
        rope, rotary = rope.flatten(0, 1), None if self._rotation is None else self._rotation.of(ALL)
        if self._window:
            rows = transform(torch.cat((latent, rope), 1), norm=norm, rotary=rotary)
            return self.window_cache(rows, self._window, PLAIN_FORMATS[self.hidden.dtype])
        cache = self.cache("latent", self.latent_format(*widths), sum(widths))
        keys = store(cache, latent, self.rows.slots, rope=rope if is_rotated else None, norm=norm, rotary=rotary)
        if traits.shares_latents and module.store_full_length_kv:
            self.step.share(kind, keys)
        return keys

    def _attend(self, picks: Picks) -> Tensor:
        module, traits, keys = self.module, self._traits, self._latents()
        rank, nope_dim, key_dim = module.kv_lora_rank, module.qk_nope_head_dim, module.qk_head_dim
        batches = self.rows.windows(self._window) if self._window else self.rows.batches()
        sink = getattr(module, traits.sink) if traits.sink else None
        span = module.config.index_kpool if traits.index_pooled else 1
        heads = Heads([Source(keys, batches, picks, span)], module.scaling, sink, rank)
        is_plain = picks.positions is not None and not traits.index_pooled

        def new_latents() -> Tensor:
            slots = self.rows.window_slots(self._window) if self._window else self.rows.slots
            return self.by_request(so.gather(keys.cache, slots, dtype=self.hidden.dtype)[:, :rank])

        expansion = Expansion(module, self.hidden, new_latents)
        queries, is_packed = by_rows(getattr(module, traits.query), self._query_input), traits.gate == traits.query
        gates = by_rows(getattr(module, traits.gate), self.hidden) if traits.gate and not is_packed else None

        def attend(chunk: Chunk) -> Tensor:
            rows = chunk.rows
            projected = queries(rows).unflatten(1, (-1, key_dim + module.v_head_dim * is_packed))
            q, q_rope = self._scaled(module, projected[..., :key_dim], rows), None
            if self._rotation is not None:
                q_rope = transform(q[..., nope_dim:], rotary=self._rotation.of(rows))
            mixed = heads.attend(chunk, expansion.absorb(q[..., :nope_dim], chunk), q_rope, plain_topk=is_plain)
            out = expansion.values(mixed, chunk)
            if traits.gate:
                gate = projected[..., key_dim:] if gates is None else gates(rows).unflatten(1, (out.shape[1], -1))
                out = out * gate.sigmoid()
            return out.flatten(1)

        return self.output(heads, attend, module.o_proj, module.o_proj)
