"""The attention backend of these models' caches, which vLLM asks for layouts and each step's metadata."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionMetadata, CommonAttentionMetadata, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout

from sieveops.integrations.vllm._backend import IndexerBackend, IndexerBuilder
from sieveops.integrations.vllm._pooled.caches import one_row, served_layers
from sieveops.integrations.vllm._pooled.families import BLOCK_MULTIPLE, GLM5NEXT
from sieveops.integrations.vllm._pooled.start_up import start_up
from sieveops.integrations.vllm._step import Step


@dataclass(slots=True)
class Metadata(AttentionMetadata):
    step: Step  # in tokens, whatever the cache's ratio
    query_start_loc: Tensor  # V4.1's Engram layers read it


class Builder(IndexerBuilder):
    def __init__(self, spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device) -> None:
        super().__init__(spec, layer_names, config, device)
        # vLLM makes its builders once the weights are loaded, and before it captures any graph.
        start_up(served_layers(config))

    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        return Metadata(super().build(common_prefix_len, common_attn_metadata), common_attn_metadata.query_start_loc)


class Backend(IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "SIEVEOPS_POOLED"

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        """Without a spec, vLLM is choosing the block size."""
        return [MultipleOf(BLOCK_MULTIPLE if kv_cache_spec is None else 1)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.BLHNC,)  # pages of different sizes lie side by side in a block

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """vLLM sizes GLM5Next's blocks by a spec of its own, so that one holds a state of linear attention."""
        if spec.cache_dtype_str not in GLM5NEXT.quantised:  # `Cache` names none
            return spec
        row = one_row(GLM5NEXT.quantised[spec.cache_dtype_str][0], spec.head_size)
        return replace(spec, state_content_bytes=row.nbytes)
