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
from sieveops.integrations.vllm._pooled import families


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


@cache
def _install_v4() -> None:
    from sieveops.integrations.vllm._pooled.deepseek_v4 import V4Attention

    digests = "de6e01e08bfa b83b58b8e942 3e7c78de1404 ed493d693e7f 1869ebd1d723 60d56bd92478"
    VLLM.apply(_deepseek_patches("vllm.models.deepseek_v4", V4Attention, digests))


@cache
def _install_v41() -> None:
    from sieveops.integrations.vllm._pooled.deepseek_v41 import V41Attention

    model = "vllm.models.deepseek_v41"
    digests = "0cbc42c8e242 9438c582a602 25b4dd034a60 9c644cbe696d 3fff013e9e50 d1b342fadd3e"
    reaching_into_layers = Patch(f"{model}.nvidia.model:DeepseekV4Model", "ce5ad76e03e3")
    # On Hopper and the A100, vLLM would record its own backends' metadata in graphs.
    recording = Patch(f"{model}.nvidia.model:records_decode_metadata", "b1cf89b1b197", lambda _: lambda _: False)
    VLLM.apply([*_deepseek_patches(model, V41Attention, digests), reaching_into_layers, recording])


def _deepseek_patches(model: str, layer: type, digests: str) -> list[Patch]:
    """vLLM's V4 and V4.1 use the same names. `digests` are in the order of these targets."""
    targets: dict[str, Any] = {
        "nvidia.model:_select_dsv4_attn_cls": lambda _: lambda _: layer,
        "attention:DeepseekV4Attention.__init__": _only_for(layer),
        "attention:DeepseekV4Attention": None,
        "attention:DeepseekV4Indexer": None,
        "compressor:DeepseekCompressor": None,
        "nvidia.flashmla:DeepseekV4FlashMLAAttention": None,
    }
    pairs = zip(targets, digests.split(), strict=True)
    return [Patch(f"{model}.{target}", digest, targets[target]) for target, digest in pairs]


@cache
def _install_glm5next() -> None:
    from vllm.model_executor.custom_op import CustomOp

    from sieveops.integrations.vllm._pooled.glm5next import Glm5NextAttention, UnusedIndexerOp

    model = "vllm.models.glm5next"
    VLLM.apply(
        [
            Patch(f"{model}.common.model:Glm5NextMLAAttention", "8044dcbb6c5f", lambda _: Glm5NextAttention),
            Patch(
                f"{model}.common.attention:Glm5NextMLAAttention.__init__", "659ccf3af8d8", _only_for(Glm5NextAttention)
            ),
            Patch(f"{model}.common.attention:Indexer", "4886fefbabfb"),
            Patch(f"{model}.nvidia.specialized_decode.runtime:specialized_decode_config", "1d873d1f752e"),
        ]
    )
    CustomOp.register_oot(UnusedIndexerOp, name="SparseAttnIndexerKpool")


_INSTALL_FAMILY = {families.V4: _install_v4, families.V41: _install_v41, families.GLM5NEXT: _install_glm5next}


def _only_for(served: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Guards the constructor of vLLM's layer, as another model class may choose among its subclasses by itself."""

    def guard(initialize: Callable[..., None]) -> Callable[..., None]:
        def __init__(layer: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(layer, served):
                raise VLLM.refusal(f"this model class, which has an attention layer of its own, {type(layer).__name__}")
            initialize(layer, *args, **kwargs)

        return __init__

    return guard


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

    def __init__(worker: Any, *args: Any, **kwargs: Any) -> None:
        _install_layers()
        initialize(worker, *args, **kwargs)
        if family := families.family_of(worker.vllm_config):
            _INSTALL_FAMILY[family]()

    return __init__
