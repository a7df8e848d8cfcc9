"""GLM5Next's sparse attention: it picks pools, and attends to their tokens and to those of the unfinished one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.models.glm5next.common.attention import Glm5NextMLAAttention
from vllm.models.glm5next.sparse_indexer import SparseAttnIndexerKpool

import sieveops as so
from sieveops.integrations.vllm._layer import FLOAT_FORMATS, multiply_by_head, norm_of
from sieveops.integrations.vllm._pooled.backend import Backend
from sieveops.integrations.vllm._pooled.caches import Cache, without_stock_caches
from sieveops.integrations.vllm._pooled.families import GLM5NEXT
from sieveops.integrations.vllm._pooled.forward_pass import Pass
from sieveops.integrations.vllm._pooled.layer import PooledLayer
from sieveops.integrations.vllm._pooled.picker import Picker
from sieveops.integrations.vllm._pooled.pooler import Pooler

# A page of index keys and gates in fp32 is then no larger than one of latents in fp8.
_RECENT_PAGES_PER_BLOCK = 2


class Glm5NextAttention(PooledLayer, Glm5NextMLAAttention):
    backend_cls, kind = Backend, None
    picker: Picker

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        with without_stock_caches(vllm_config):
            super().__init__(vllm_config, *args, **kwargs)
        self.vllm_config, self.query_heads = vllm_config, self.num_local_heads
        formats, indexer, ratio = GLM5NEXT.formats(vllm_config), self.indexer, self.indexer.index_kpool
        self.tokens = Cache(self, self.mla_attn.mla.layer_name, formats.tokens, self.kv_lora_rank)
        keys = Cache(self, indexer.k_cache.prefix, formats.keys, indexer.head_dim, ratio=ratio)
        is_quantised = formats.keys not in FLOAT_FORMATS.values()
        self.picker = Picker(keys, indexer.n_head, indexer.topk_tokens // ratio, hadamard=is_quantised)
        self._pooler = Pooler(self, indexer.prefix, indexer.head_dim, ratio, _RECENT_PAGES_PER_BLOCK, False)

    @property
    def picks(self) -> Tensor:
        return self.mla_attn.topk_indices_buffer[:, : (self.picker.k + 1) * self.picker.keys.ratio - 1]

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        out = multiply_by_head(self.attend(positions, hidden_states), self.mla_attn.mla.W_UV)
        return self.o_proj(out.flatten(1))[0]

    def prepare(self, now: Pass, positions: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        low_rank, latent = self.fused_qkv_a_proj(hidden_states)[0].split([self.q_lora_rank, self.kv_lora_rank], dim=-1)
        latents, indexer = now[self.tokens], self.indexer
        so.store(latents.cache, latent, latents.slots, norm=norm_of(self.kv_a_layernorm))
        low_rank = so.transform(low_rank, norm=norm_of(self.q_a_layernorm))
        q = self.q_b_proj(low_rank)[0].unflatten(1, (self.query_heads, -1))
        q = multiply_by_head(q, self.mla_attn.mla.W_UK_T)
        keys, weights = indexer.wk_weights_proj(hidden_states)
        gates = hidden_states @ indexer.index_kpool_compress_gate.to(hidden_states.dtype).T
        norm = so.Norm(indexer.k_norm.weight, indexer.k_norm.bias, eps=indexer.k_norm.eps, center=True)
        self._pooler.keep(now, keys, gates, norm)
        if self.mla_attn.skip_topk:  # a later draft, which reuses the first one's picks
            return q, None, None
        return q, *self.picker.queries(indexer.wq_b(low_rank)[0], weights)

    def close_pools(self, now: Pass) -> None:
        keys = self._pooler.close(now, self.indexer.index_kpool_compress_ape)
        self.picker.store(now, keys, now.closed_slots(self.picker.keys))

    def pick(self, now: Pass, positions: Tensor, q: Tensor, weights: Tensor) -> None:
        pools, lengths = self.picks.new_empty(len(q), self.picker.k), now.once("lengths", lambda: positions.int() + 1)
        self.picker.pick(now, q, weights, pools)
        so.expand_blocks(pools, self.picker.keys.ratio, lengths, tail=True, out=self.picks[: len(q)])

    def attention(self, now: Pass, positions: Tensor, q: Tensor) -> partial[Any]:
        latents, picks = now[self.tokens].cache, self.picks[: len(q)]
        return partial(so.sparse_attention, q, latents, picks, self.scaling, batch=now.batch(self.tokens))


class UnusedIndexerOp(SparseAttnIndexerKpool):
    """vLLM's constructor would insist on DeepGEMM."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        torch.nn.Module.__init__(self)
