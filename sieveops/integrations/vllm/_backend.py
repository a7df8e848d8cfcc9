"""The attention backend that vLLM asks for cache layouts and each step's metadata."""

from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
    MultipleOf,
)

from sieveops.integrations.vllm._config import CACHE_DTYPES
from sieveops.integrations.vllm._engine import VLLM
from sieveops.integrations.vllm._layer import FLOAT_FORMATS, SparseLayer
from sieveops.integrations.vllm._start_up import start_up
from sieveops.integrations.vllm._step import Step, make_step


class Impl(MLAAttentionImpl):
    """Tells vLLM what a layer can do. The layer itself calls the ops."""

    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    can_return_lse_for_decode = True

    def __init__(
        self, num_heads: int, head_size: int, scale: float, kv_cache_dtype: str, topk_indices_buffer: Tensor, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale, self.kv_cache_dtype = num_heads, head_size, scale, kv_cache_dtype
        self.format = "fp8_ds_mla" if kv_cache_dtype == "fp8_ds_mla" else FLOAT_FORMATS[torch.get_default_dtype()]
        self.first_picks = topk_indices_buffer
        self.layer: SparseLayer | None = None

    def served_layer(self) -> SparseLayer:
        return self.layer or self.forward_mqa()

    def forward_mqa(self, *_: Any, **__: Any) -> NoReturn:
        raise VLLM.refusal("this model class (--model-class-overrides), which has an attention layer of its own")


class IndexerBuilder(AttentionMetadataBuilder):
    # `Step.uniform` and `Step.share` rely on a full graph holding only decode steps with equal rows.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device) -> None:
        super().__init__(spec, layer_names, config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        return make_step(
            self.vllm_config,
            common.seq_lens,
            common.block_table_tensor,
            common.query_start_loc,
            num_tokens=common.num_actual_tokens,
            max_query_len=int(common.max_query_len),
            max_seq_len=int(common.max_seq_len),
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """There is nothing to update: the ops read the lengths when they run."""


class Builder(IndexerBuilder):
    def __init__(self, spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device) -> None:
        super().__init__(spec, layer_names, config, device)
        # vLLM makes its builders once the weights are loaded, and before it captures any graph.
        impls = (getattr(each, "impl", None) for each in config.compilation_config.static_forward_context.values())
        start_up([impl.served_layer() for impl in impls if isinstance(impl, Impl)])


class IndexerBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "SIEVEOPS_INDEXER"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(64)]

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class Backend(IndexerBackend):
    supported_dtypes: ClassVar = list(FLOAT_FORMATS)
    supported_kv_cache_dtypes: ClassVar = list(CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks it up among its backends' names

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [512, 576]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True
