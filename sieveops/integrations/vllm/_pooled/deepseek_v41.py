"""DeepSeek V4.1's attention. A few layers write the entries and index keys, and a few more pick among them."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.models.deepseek_v41.nvidia.flashmla import DeepseekV4FlashMLAAttention

import sieveops as so
from sieveops.integrations.vllm._layer import norm_of, rotary_of
from sieveops.integrations.vllm._pooled.caches import Cache, without_stock_caches
from sieveops.integrations.vllm._pooled.deepseek import DeepseekLayer
from sieveops.integrations.vllm._pooled.families import V41
from sieveops.integrations.vllm._pooled.forward_pass import Pass
from sieveops.integrations.vllm._pooled.picker import Picker
from sieveops.integrations.vllm._pooled.pooler import Pooler

_RECENT_PAGES_PER_BLOCK = 16


class V41Attention(DeepseekLayer, DeepseekV4FlashMLAAttention):
    query_norm = None

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        with without_stock_caches(vllm_config):
            super().__init__(vllm_config, *args, **kwargs)
        self.vllm_config, formats, ratio = vllm_config, V41.formats(vllm_config), self.compress_ratio
        self.add_window(formats.tokens)
        self.dequantise_wo_a_on_loading()
        self._pooler = None
        if self.is_kv_source:
            # Later layers find these by vLLM's names for them.
            Cache(self, self.prefix, formats.entries, self.head_dim, ratio=ratio)
            Cache(self, self.indexer.k_cache.prefix, formats.keys, self.indexer.head_dim, ratio=ratio)
            if ratio > 1:
                self._pooler = Pooler(
                    self, self.compressor.prefix, self.head_dim, ratio, _RECENT_PAGES_PER_BLOCK, False
                )
        caches = vllm_config.compilation_config.static_forward_context
        self.entries = caches[self.compressed_cache_prefix] if ratio else None
        self.picker = None if self.indexer is None else self._picker(caches[self.indexer.k_cache.prefix])
        self.kind = (ratio, self.is_kv_source, self.picker and (self.picker.top_blocks, self.picker.uses_candidates))

    def _picker(self, keys: Cache) -> Picker:
        heads, k, source = self.indexer.n_head, self.indexer.topk_tokens, self.candidate_source_layer
        if self.candidate_topk_blocks <= 0 or not 0 <= source <= self.layer_id:
            return Picker(keys, heads, k)
        if source == self.layer_id:
            return Picker(keys, heads, k, top_blocks=self.candidate_topk_blocks, block_size=self.candidate_block_size)
        return Picker(keys, heads, k, uses_candidates=True, block_size=self.candidate_block_size)

    def keep(self, now: Pass, positions: Tensor, *for_compressors: Any) -> None:
        if self._pooler is not None:
            self._pooler.keep(now, *for_compressors)
        elif self.is_kv_source:
            assert self.entries is not None and self.picker is not None
            self._store(now, for_compressors[0], positions, now[self.entries].slots, now[self.picker.keys].slots)

    def close_pools(self, now: Pass) -> None:
        if self._pooler is not None:
            assert self.entries is not None and self.picker is not None
            starts = now.closed(self.entries, self.compress_ratio).starts
            slots = now.closed_slots(self.entries), now.closed_slots(self.picker.keys)
            self._store(now, self._pooler.close(now, None), starts, *slots)

    def _store(self, now: Pass, rows: Tensor, positions: Tensor, slots: Tensor, key_slots: Tensor) -> None:
        assert self.entries is not None and self.picker is not None
        latent = so.transform(rows.to(self.vllm_config.model_config.dtype), norm=norm_of(self.compressor.norm))
        rotary = rotary_of(self.rotary_emb, positions)
        so.store(now[self.entries].cache, latent, slots, rotary=rotary)
        self.picker.store(now, self.indexer.wk(latent)[0], key_slots, norm=norm_of(self.indexer.k_norm), rotary=rotary)

    def has_picks(self) -> bool:
        return True

    def project_groups(self, groups: Tensor) -> Tensor:
        return self._wo_b_proj(groups)
