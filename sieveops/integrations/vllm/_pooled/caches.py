"""A model's caches as vLLM sees them: layers that say what to allocate."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.math_utils import round_up
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec

import sieveops as so

_PAGE_ALIGNMENT = 512


class Cache(torch.nn.Module, AttentionLayerBase):
    """One row for every `ratio` tokens. With a `window`, vLLM frees the pages of the tokens before it.

    All caches draw on one supply of blocks. One of wide rows that are soon freed has `pages_per_block` short pages for
    each block of the others. A cache that is not `in_prefixes` has lost its rows when a request reuses a prefix.
    """

    bounded_replay = False  # V4.1's model asks

    def __init__(
        self,
        layer: Any,
        prefix: str,
        format: str,
        dim: int,
        *,
        ratio: int = 1,
        window: int | None = None,
        pages_per_block: int = 1,
        in_prefixes: bool = True,
    ) -> None:
        super().__init__()
        self.layer: Callable[[], Any] = weakref.ref(layer)  # which would otherwise become this module's child
        self.config = layer.vllm_config
        self.prefix, self.format, self.dim, self.ratio, self.window = prefix, format, dim, ratio, window
        self._pages_per_block, self._in_prefixes = pages_per_block, in_prefixes
        self.kv_cache = torch.tensor([])
        self.config.compilation_config.static_forward_context[prefix] = self

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)

    def get_attn_backend(self) -> Any:
        return self.layer().backend_cls

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = self._spec
        if self.window is None:
            return FullAttentionManager.layer_config(spec)
        return SlidingWindowManager.layer_config(
            spec, sliding_window=self.window, rebuilt_by_replay=not self._in_prefixes
        )

    def stand_in(self, device: torch.device) -> Tensor:
        """Two empty pages with room between them, as vLLM's have, so that ops choose the same kernels."""
        spec = self._spec
        stride = round_up(2 * spec.page_size_bytes, spec.block_stride_alignment) // spec.dtype.itemsize
        blocks = torch.zeros(2, stride, dtype=spec.dtype, device=device)
        return blocks[:, : spec.num_states * spec.head_size].unflatten(1, (-1, spec.head_size))

    @cached_property
    def _spec(self) -> MLAAttentionSpec:
        """vLLM settles the block size after it has built the model, and overwrites it once it has the specs."""
        row = one_row(self.format, self.dim)
        return MLAAttentionSpec(
            block_size=self.config.cache_config.block_size // self._pages_per_block,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=row.numel(),
            dtype=row.dtype,
            tokens_per_state=self.ratio,
            alignment=_PAGE_ALIGNMENT,
            # `Pooler` reads the rows of all pages as one table.
            block_stride_alignment=math.lcm(_PAGE_ALIGNMENT, row.nbytes if self.format == "fp32" else 1),
        )


def served_layers(config: VllmConfig) -> list[Any]:
    caches = config.compilation_config.static_forward_context.values()
    return list(dict.fromkeys(each.layer() for each in caches if isinstance(each, Cache)))


def one_row(format: str, dim: int) -> Tensor:
    return so.PagedCache.zeros(format, 1, 1, dim=dim, device="meta").planes[0]


@contextmanager
def without_stock_caches(config: VllmConfig) -> Iterator[None]:
    """For vLLM's constructors, which build the weights. The caches that they declare are dropped.

    Meanwhile they see plain settings, or they would refuse the formats that vLLM's kernels lack, and warm those up.
    """
    plain = [
        (config.cache_config, "cache_dtype", "auto"),
        (config.attention_config, "indexer_kv_dtype", "auto"),
        (config.attention_config, "indexer_sparse_logits", False),
        (config.kernel_config, "enable_jit_warmup", False),
    ]
    layers = config.compilation_config.static_forward_context
    earlier, given = set(layers), [(owner, name, getattr(owner, name)) for owner, name, _ in plain]
    try:
        for setting in plain:
            setattr(*setting)
        yield
    finally:
        for setting in given:
            setattr(*setting)
    for name in layers.keys() - earlier:
        del layers[name]
