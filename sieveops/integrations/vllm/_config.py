"""Refuses a vLLM configuration that the plugin cannot serve, and points any other at its backend."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from sieveops.integrations.vllm._engine import VLLM
from sieveops.integrations.vllm._pooled import families

_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel")
_SPECULATIVE_METHODS = ("mtp", "ngram")
_FP8_NAMES = ("fp8", "fp8_e4m3")
CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8_ds_mla")
INDEX_FORMATS = {"auto": "fp8_index", "fp8": "fp8_index", "bf16": "bf16", "fp32": "fp32"}


def before_model_defaults(config: VllmConfig) -> None:
    if unserved := list(_unserved(config)):
        raise VLLM.refusal("; ".join(unserved))
    # `dcp` has collectives of its own. GLM's defaults would copy weights to every rank for the sake of vLLM's.
    config.parallel_config.set_dcp_defaults()


def after_model_defaults(config: VllmConfig) -> None:
    config.attention_config.backend = AttentionBackendEnum.CUSTOM
    if family := families.family_of(config):
        families.set_defaults(family, config)
    elif config.cache_config.cache_dtype in _FP8_NAMES:
        config.cache_config.cache_dtype = "fp8_ds_mla"


def _unserved(config: VllmConfig) -> Iterator[str]:
    model, attention, parallel = config.model_config, config.attention_config, config.parallel_config
    if family := families.family_of(config):
        yield from families.unserved(family, config)
    elif model.architecture in _ARCHITECTURES:
        yield from _unserved_caches(config)
    else:
        served = (*_ARCHITECTURES[:2], *(each.architectures[0] for each in families.FAMILIES))
        yield f"the architecture {model.architecture}, only {', '.join(served)}"
        return
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"the platform {current_platform.device_name}"
    speculative = config.speculative_config
    backends = {attention.backend, *attention.backend_per_kind.values(), speculative and speculative.attention_backend}
    for backend in backends - {None, AttentionBackendEnum.CUSTOM}:
        yield f"the attention backend {backend.name}"
    if speculative and speculative.method not in _SPECULATIVE_METHODS:
        yield f"speculative decoding by {speculative.method}, only by {' or '.join(_SPECULATIVE_METHODS)}"
    in_use = {
        "adaptive verification": speculative and speculative.enable_adaptive_verification,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "micro-batching (--enable-dbo)": parallel.use_ubatching,
        "HiSparse": attention.hisparse_config is not None,
        "KV connectors (--kv-transfer-config)": config.kv_transfer_config and config.kv_transfer_config.kv_connector,
        "KV offloading (--kv-offloading-size)": config.cache_config.kv_offloading_size is not None,
        "LoRA": config.lora_config is not None,
        "non-causal attention": attention.use_non_causal or not getattr(model.hf_text_config, "is_causal", True),
        "attention_bias": getattr(model.hf_text_config, "attention_bias", False),  # vLLM would drop the biases
        "positions with several axes (mrope_section)": model.uses_mrope,
        "llama_4_scaling": getattr(model.hf_config, "llama_4_scaling", None) is not None,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "VLLM_MLA_DISABLE": envs.VLLM_MLA_DISABLE,
    }
    yield from (feature for feature, is_used in in_use.items() if is_used)


def _unserved_caches(config: VllmConfig) -> Iterator[str]:
    if config.cache_config.cache_dtype not in (*CACHE_DTYPES, *_FP8_NAMES):
        yield f"--kv-cache-dtype {config.cache_config.cache_dtype}"
    if config.attention_config.indexer_kv_dtype not in INDEX_FORMATS:
        yield f"indexer_kv_dtype {config.attention_config.indexer_kv_dtype}, only {', '.join(INDEX_FORMATS)}"
