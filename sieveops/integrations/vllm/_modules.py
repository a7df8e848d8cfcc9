"""The modules that take the place of vLLM's. They keep its constructors, and so its weights and their loading."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from sieveops.integrations.vllm._config import INDEX_FORMATS
from sieveops.integrations.vllm._engine import VLLM
from sieveops.integrations.vllm._layer import FLOAT_FORMATS, SparseLayer


class CudaModelAttention(SparseLayer, DeepseekV32Attention):
    """For the model class that vLLM runs on NVIDIA GPUs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config = get_current_vllm_config()
        self.impl.layer = self

    @property
    def mla(self) -> Any:
        return self

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        projected, for_indexer = self.project(hidden_states)
        num_tokens = positions.shape[0]
        if self.sequence_parallel_moe or hidden_states.shape[0] < num_tokens:
            # Each rank has a share of the tokens, whose projections are cheaper to gather than they are.
            width = projected.shape[1]
            both = projected if for_indexer is None else torch.cat((projected, for_indexer), dim=1)
            both = sp_all_gather(both.contiguous())[:num_tokens]
            projected, for_indexer = both[:, :width], None if for_indexer is None else both[:, width:]
        return self.run(positions, projected, for_indexer)


class GenericModelAttention(SparseLayer, MultiHeadLatentAttentionWrapper):
    """For the model class that vLLM can compile."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.dcp_q_replicate:
            raise VLLM.refusal("replicated queries (--dcp-q-replicate) in the generic model class")
        self.config = get_current_vllm_config()
        self.mla.impl.layer = self
        # vLLM points a draft at the target's picks by setting this name on every module that has it.
        self.mla.topk_indices_buffer = self.mla.impl.first_picks

    @property
    def mla(self) -> Any:
        return self.mla_attn

    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: None = None) -> Tensor:
        return self.run(positions, *self.project(hidden_states))


class IndexerOp(SparseAttnIndexer):
    """Gives the index cache its format. It is never called, and vLLM's constructor would insist on DeepGEMM."""

    def __init__(self, k_cache: Any, *args: Any, **kwargs: Any) -> None:
        torch.nn.Module.__init__(self)
        config = get_current_vllm_config()
        self.format = INDEX_FORMATS[config.attention_config.indexer_kv_dtype]
        for dtype, format in FLOAT_FORMATS.items():
            if format == self.format:
                k_cache.dtype, k_cache.head_dim = dtype, config.model_config.hf_config.index_head_dim
