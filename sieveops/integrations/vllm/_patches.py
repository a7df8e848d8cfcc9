"""Every hook that the plugin uses, and every patch that it makes where vLLM has no hook.

A digest is that of the target's source in the tested release. `digest_of(target)` gives a new one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from sieveops.integrations._engines import Patch
from sieveops.integrations.vllm import _config
from sieveops.integrations.vllm._engine import LAYER_OP, VLLM


def install() -> None:
    VLLM.apply(
        [
            Patch("vllm.config.vllm:VllmConfig.try_verify_and_update_config", "ad62188103bb", _configuring),
            Patch("vllm.config.compilation:CompilationConfig.set_splitting_ops_for_v1", "ee97399a09b8", _splitting),
            Patch("vllm.v1.worker.worker_base:WorkerBase.__init__", "caf0de3cc6d6", _installing_layers),
        ]
    )
    register_backend(AttentionBackendEnum.CUSTOM, "sieveops.integrations.vllm._backend.Backend")


@cache
def _install_layers() -> None:
    from vllm.model_executor.custom_op import CustomOp, PluggableLayer

    from sieveops.integrations.vllm._backend import IndexerBackend
    from sieveops.integrations.vllm._modules import CudaModelAttention, GenericModelAttention, IndexerOp

    generic_model = "vllm.model_executor.models.deepseek_v2"
    VLLM.apply(
        [
            Patch(
                "vllm.models.deepseek_v32.nvidia.model:DeepseekV32Attention",
                "b7e23c516412",
                lambda _: CudaModelAttention,
            ),
            Patch(
                f"{generic_model}:DeepseekV32IndexerCache.get_attn_backend",
                "47f840a16003",
                lambda _: lambda _: IndexerBackend,
            ),
            # Not replaced, but `SparseLayer` does their work in their place, or relies on what they pass.
            Patch("vllm.models.deepseek_v32.attention:DeepseekV32Indexer", "99a75ecf022f"),
            Patch(f"{generic_model}:Indexer", "bfe5c82faf70"),
            Patch("vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper", "32e110dc3bb2"),
            Patch("vllm.v1.worker.gpu.attn_utils:build_attn_metadata", "cde1b611fc4c"),
        ]
    )
    PluggableLayer.register_oot(GenericModelAttention, name="MultiHeadLatentAttentionWrapper")
    CustomOp.register_oot(IndexerOp, name="SparseAttnIndexer")


def _configuring(apply_model_defaults: Callable[[Any], None]) -> Callable[[Any], None]:
    """vLLM's own hook is for one architecture at a time, and so could not refuse the others."""

    def try_verify_and_update_config(config: Any) -> None:
        if config.model_config is not None:
            _config.before_model_defaults(config)
            apply_model_defaults(config)
            _config.after_model_defaults(config)

    return try_verify_and_update_config


def _splitting(set_defaults: Callable[..., None]) -> Callable[..., None]:
    """Keeps attention out of piecewise graphs, which would replay it with another batch's shape."""

    def set_splitting_ops_for_v1(config: Any, *args: Any, **kwargs: Any) -> None:
        set_defaults(config, *args, **kwargs)
        if config.splitting_ops and f"vllm::{LAYER_OP}" not in config.splitting_ops:
            config.splitting_ops.append(f"vllm::{LAYER_OP}")

    return set_splitting_ops_for_v1


def _installing_layers(initialize: Callable[..., None]) -> Callable[..., None]:
    """Only workers import the models. That can initialise CUDA, after which a process cannot fork."""

    def __init__(*args: Any, **kwargs: Any) -> None:
        _install_layers()
        initialize(*args, **kwargs)

    return __init__
