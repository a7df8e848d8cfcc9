"""DeepSeek V4's attention. Each layer pools its own entries, and at ratio 4 its own index keys."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

import sieveops as so
from sieveops.integrations.vllm._layer import norm_of, rotary_of
from sieveops.integrations.vllm._pooled.caches import Cache, without_stock_caches
from sieveops.integrations.vllm._pooled.deepseek import DeepseekLayer
from sieveops.integrations.vllm._pooled.families import V4
from sieveops.integrations.vllm._pooled.forward_pass import Pass
from sieveops.integrations.vllm._pooled.picker import Picker
from sieveops.integrations.vllm._pooled.pooler import Pooler

# By ratio. A page of a compressor's fp32 rows is then about as large as one of the window.
_RECENT_PAGES_PER_BLOCK = {4: 64, 128: 32}


class V4Attention(DeepseekLayer, DeepseekV4FlashMLAAttention):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        with without_stock_caches(vllm_config):
            super().__init__(vllm_config, *args, **kwargs)
        self.vllm_config, self.query_norm = vllm_config, so.Norm(eps=self.eps)
        formats, self.kind = V4.formats(vllm_config), self.compress_ratio
        self.add_window(formats.tokens)
        self.dequantise_wo_a_on_loading()
        self._compressors: list[tuple[Any, Pooler, Cache]] = []
        self.entries = None if self.compressor is None else self._add_pools(self.compressor, formats.entries)
        self.picker = None
        if self.indexer is not None:
            keys = self._add_pools(self.indexer.compressor, formats.keys)
            self.picker = Picker(keys, self.indexer.n_head, self.indexer.topk_tokens)

    def _add_pools(self, compressor: Any, format: str) -> Cache:
        ratio, dim = compressor.compress_ratio, compressor.head_dim
        pools = Cache(self, compressor.k_cache_prefix, format, dim, ratio=ratio)
        pooler = Pooler(self, compressor.prefix, dim, ratio, _RECENT_PAGES_PER_BLOCK[ratio], compressor.overlap)
        self._compressors.append((compressor, pooler, pools))
        return pools

    def keep(self, now: Pass, positions: Tensor, *for_compressors: Any) -> None:
        for (_, pooler, _), values_and_gates in zip(self._compressors, for_compressors, strict=False):
            pooler.keep(now, values_and_gates)

    def close_pools(self, now: Pass) -> None:
        for compressor, pooler, pools in self._compressors:
            rotary = rotary_of(self.rotary_emb, now.closed(pools, pools.ratio).starts)
            rows = pooler.close(now, compressor.ape)
            so.store(now[pools].cache, rows, now.closed_slots(pools), norm=norm_of(compressor.norm), rotary=rotary)

    def has_picks(self) -> bool:
        return self.picker is not None

    def project_groups(self, groups: Tensor) -> Tensor:
        return self.wo_b(groups)
