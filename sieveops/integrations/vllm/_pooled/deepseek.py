"""What DeepSeek V4 and V4.1 share: a sliding window and pooled entries in one softmax."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod

import sieveops as so
from sieveops.integrations.vllm._engine import VLLM
from sieveops.integrations.vllm._layer import multiply_by_head, norm_of, rotary_of
from sieveops.integrations.vllm._pooled.backend import Backend
from sieveops.integrations.vllm._pooled.caches import Cache
from sieveops.integrations.vllm._pooled.forward_pass import Pass
from sieveops.integrations.vllm._pooled.layer import PooledLayer

_WINDOW_PAGES_PER_BLOCK = 4


class DeepseekLayer(PooledLayer):
    backend_cls = Backend
    query_norm: so.Norm | None
    entries: Cache | None

    # From vLLM's module.
    prefix: str
    head_dim: int
    window_size: int
    q_lora_rank: int
    n_local_heads: int
    n_local_groups: int
    scale: float
    attn_sink: Tensor
    topk_indices_buffer: Tensor
    q_norm: Any
    kv_norm: Any
    wq_b: Any
    wo_a: Any
    indexer: Any
    rotary_emb: Any
    _run_parallel_input_projections: Any

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    @property
    def picks(self) -> Tensor:
        return self.topk_indices_buffer

    def add_window(self, format: str) -> None:
        pages: dict[str, Any] = {"window": self.window_size, "pages_per_block": _WINDOW_PAGES_PER_BLOCK}
        self.tokens = self.swa_cache_layer = Cache(self, f"{self.prefix}.swa_cache", format, self.head_dim, **pages)
        self.query_heads = self.n_local_heads

    def dequantise_wo_a_on_loading(self) -> None:
        """vLLM's only kernel for this grouped projection in fp8 is DeepGEMM's, which not every GPU has."""
        method = self.wo_a.quant_method
        if not (isinstance(method, UnquantizedLinearMethod) or DequantLinearMethod.wrap(self.wo_a)):
            raise VLLM.refusal(f"the output projection wo_a under {type(method).__name__}, only unquantised or in fp8")

    def keep(self, now: Pass, positions: Tensor, *for_compressors: Any) -> None:
        """Stores what the compressors' projections make of each token."""
        raise NotImplementedError

    def project_groups(self, groups: Tensor) -> Tensor:
        raise NotImplementedError

    def has_picks(self) -> bool:
        """Otherwise it attends to all of its entries."""
        raise NotImplementedError

    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: None = None) -> Tensor:
        out, weight = self.attend(positions, hidden_states), self.wo_a.weight
        so.transform(out, rotary=so.Rotary(self.rotary_emb.cos_sin_cache, positions, inverse=True), out=out)
        groups = self.n_local_groups
        out = multiply_by_head(out.flatten(1).unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1)).mT)
        return self.project_groups(out.flatten(1))

    def prepare(self, now: Pass, positions: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        projected, *for_compressors, weights = self._run_parallel_input_projections(hidden_states)
        low_rank, keys = projected.split([self.q_lora_rank, self.head_dim], dim=-1)
        rotary, window = rotary_of(self.rotary_emb, positions), now[self.tokens]
        so.store(window.cache, keys, window.slots, norm=norm_of(self.kv_norm), rotary=rotary)
        self.keep(now, positions, *for_compressors)
        low_rank = so.transform(low_rank, norm=norm_of(self.q_norm))
        q = self.wq_b(low_rank).unflatten(1, (self.n_local_heads, -1))
        so.transform(q, norm=self.query_norm, rotary=rotary, out=q)
        if self.picker is None:
            return q, None, None
        return q, *self.picker.queries(self.indexer.wq_b(low_rank)[0], weights, rotary)

    def pick(self, now: Pass, positions: Tensor, q: Tensor, weights: Tensor) -> None:
        assert self.picker is not None
        self.picker.pick(now, q, weights, self.picks[: len(q)])

    def attention(self, now: Pass, positions: Tensor, q: Tensor) -> partial[Any]:
        recent = now.once("window", lambda: so.window_indices(positions + 1, self.window_size))
        options: dict[str, Any] = {"batch": now.batch(self.tokens), "sink": self.attn_sink}
        if self.entries is not None:
            options["extra_cache"], options["extra_batch"] = now[self.entries].cache, now.batch(self.entries)
            options["extra_indices"] = self.picks[: len(q)] if self.has_picks() else None
        return partial(so.sparse_attention, q, now[self.tokens].cache, recent, self.scale, **options)
