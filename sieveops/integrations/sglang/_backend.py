"""SGLang's sparse attention backend, with its metadata and stores, and our attention."""

import logging
from typing import Any

import torch
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.runtime_context import get_exec
from torch import Tensor

import sieveops as so
from sieveops.integrations.sglang._arguments import refuse_unserved
from sieveops.integrations.sglang._engine import SGLANG
from sieveops.integrations.sglang._step import batch_of, latent_cache

_log = logging.getLogger("sieveops")


class SieveopsBackend(dsa_backend.DeepseekSparseAttnBackend):
    def __init__(self, model_runner: Any, *args: Any, **kwargs: Any) -> None:
        if not model_runner.is_draft_worker:
            refuse_unserved(model_runner.server_args)  # they may have been resolved before the plugin was loaded
        super().__init__(model_runner, *args, **kwargs)
        # Under a name that it does not know, SGLang builds no kernel's schedule and keeps picks as slots.
        self.dsa_prefill_impl = self.dsa_decode_impl = "sieveops"
        self._is_batch_invariant = get_exec().deterministic.enable_deterministic_inference
        if not model_runner.is_draft_worker:
            _log.info(SGLANG.start_up_line(self._backends(model_runner.model_config.hf_config.index_n_heads)))

    def forward_extend(self, *args: Any, **kwargs: Any) -> Tensor:
        # Where no row sees more than k positions, SGLang prefills with dense attention on expanded heads.
        return (super().forward_extend if self.use_mha else self.forward_decode)(*args, **kwargs)

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        topk_indices: Tensor,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        attn_sink: Tensor | None = None,
        **unserved: Any,
    ) -> Tensor:
        if given := [name for name, value in unserved.items() if value is not None and value is not False]:
            raise SGLANG.refusal(f"attention with {', '.join(given)}")
        if k is not None and save_kv_cache:
            where = KVWriteLoc.for_layer(forward_batch, layer)
            self.kv_layers.layer(layer.layer_id).store_mla(layer, where, k, k_rope)
        cache, rows, heads = latent_cache(self.token_to_kv_pool, layer.layer_id), q.shape[0], layer.tp_q_head_num
        if not self.use_fused_topk:
            batch = batch_of(self.forward_metadata)
            topk_indices = so.to_slots(topk_indices[: batch.lengths.shape[0]], batch, cache)
        counts = self.forward_metadata.dsa_cache_seqlens_int32
        return so.sparse_attention(
            q.view(rows, heads, layer.head_dim if q_rope is None else layer.v_head_dim),
            cache,
            self._pad_topk_indices(topk_indices, rows),
            layer.scaling,
            batch=None,
            q_rope=None if q_rope is None else q_rope.view(rows, heads, layer.head_dim - layer.v_head_dim),
            counts=counts if counts.shape[0] == rows else None,
            sink=attn_sink,
            value_dim=layer.v_head_dim,
            batch_invariant=self._is_batch_invariant,
        )

    def _refresh_paged_mqa_schedule_metadata(self, metadata: Any, seqlens_32_2d: Tensor) -> None:
        """There is no schedule."""

    def _build_topk_v2_plan(self, seqlens_expanded: Tensor) -> None:
        """There is no plan."""

    def _backends(self, index_heads: int) -> dict[str, str | None]:
        """Who runs the ops of a decode step."""
        pool, k = self.token_to_kv_pool, self.dsa_index_topk
        cache = latent_cache(pool, pool.start_layer)
        keys = so.PagedCache.zeros("fp8_index", 1, pool.index_page_size, device=cache.device)
        picks = torch.zeros((1, k), dtype=torch.int32, device=cache.device)
        batch, weights = so.Batch(picks[:, 0], picks), picks.new_zeros((1, index_heads), dtype=torch.float32)
        index_q = picks.new_zeros((1, index_heads, keys.dim), dtype=torch.uint8).view(torch.float8_e4m3fn)
        q = picks.new_zeros((1, self.num_q_heads, cache.dim), dtype=torch.bfloat16)
        invariant = self._is_batch_invariant
        chosen = {
            "indexer_topk": so.explain(so.indexer_topk, index_q, weights, keys, batch, k),
            "to_slots": so.explain(so.to_slots, picks, batch, keys),
            "sparse_attention": so.explain(
                so.sparse_attention, q, cache, picks, 1.0, batch=None, batch_invariant=invariant
            ),
        }
        return {op: explanation.backend for op, explanation in chosen.items()}
