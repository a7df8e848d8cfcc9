"""Refuses server arguments that the plugin cannot serve, and gives the others a cache that it can read."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolved_view
from sglang.srt.configs.model_config import dsa_shared_kv_providers, get_dsa_index_kpool, is_deepseek_dsa
from sglang.srt.platforms import current_platform

from sieveops.integrations.sglang._engine import SGLANG

# Checkpoints of V3.2 come under either of the first two names.
_ARCHITECTURES = ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")
# Under this name SGLang keeps an fp8 cache in `fp8_ds_mla`, and rotates the queries before attention.
_DSA_BACKEND = "flashmla_kv"
_ATTENTION_BACKENDS = (None, "dsa", "nsa")
_SERVED_VALUES = {
    "attention_backend": _ATTENTION_BACKENDS,
    "prefill_attention_backend": _ATTENTION_BACKENDS,
    "decode_attention_backend": _ATTENTION_BACKENDS,
    "speculative_draft_attention_backend": _ATTENTION_BACKENDS,
    "dsa_prefill_backend": (None, _DSA_BACKEND),
    "dsa_decode_backend": (None, _DSA_BACKEND),
    "dsa_paged_mqa_logits_backend": ("auto",),
    "dsa_topk_backend": ("sgl-kernel",),
    "speculative_dsa_topk_backend": ("sgl-kernel",),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3"),
    "speculative_algorithm": (None, "EAGLE", "NEXTN"),
    "speculative_eagle_topk": (None, 0, 1),
    "dllm_algorithm": (None,),
    "dcp_size": (1,),
    "attn_cp_size": (1,),
}
_UNSERVED_FLAGS = (
    "enable_dsa_cache_layer_split",
    "enable_dsa_fp4_indexer",
    "enable_flashindexer",
    "enable_fp4_indexer",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_nvidia_megakernel",
    "enable_prefill_cp",
    "enable_unified_memory",
)


def refuse_unserved(server_args: Any) -> None:
    """Judges what has been decided so far, so it can be called at any point of SGLang's resolution."""
    if unserved := list(_unserved(resolved_view(server_args), model_config_of(server_args).hf_config)):
        raise SGLANG.refusal("; ".join(unserved))


def choose_cache_layout(server_args: Any) -> None:
    declare_resolution(server_args, "sieveops", dsa_prefill_backend=_DSA_BACKEND, dsa_decode_backend=_DSA_BACKEND)


def _unserved(arguments: Any, model: Any) -> Iterator[str]:
    if model.architectures[0] not in _ARCHITECTURES or not is_deepseek_dsa(model):
        yield f"the architecture {model.architectures[0]}, only DeepSeek V3.2's and GLM-5's"
        return
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"the platform {current_platform.device_name}"
    for name, served in _SERVED_VALUES.items():
        if (value := getattr(arguments, name)) not in served:
            yield f"{_flag(name)} {value}"
    yield from (_flag(name) for name in _UNSERVED_FLAGS if getattr(arguments, name))
    in_use = {
        "pooled index keys": get_dsa_index_kpool(model) > 1,
        "layers that share a cache": dsa_shared_kv_providers(model),
        "index_init_tokens": getattr(model, "index_init_tokens", 0),
        "index_local_tokens": getattr(model, "index_local_tokens", 0),
    }
    yield from (f"a model with {feature}" for feature, is_used in in_use.items() if is_used)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
