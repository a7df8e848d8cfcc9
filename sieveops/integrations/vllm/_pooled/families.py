"""What each family of models keeps in its caches, and which of vLLM's settings it cannot have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from vllm.config import CompilationMode, VllmConfig
from vllm.logger import init_logger

# Every page then holds a multiple of 64 index keys, and whole pools of any size.
BLOCK_MULTIPLE = 256

_log = init_logger("vllm.sieveops")
_FLOAT_FORMATS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_INDEX_FORMATS = {"fp8": "fp8_index", "bf16": "bf16", "fp32": "fp32"}
_FP8_NAMES = ("fp8", "fp8_e4m3", "fp8_ds_mla")


class Formats(NamedTuple):
    tokens: str
    entries: str  # the pooled rows that DeepSeek's models attend to
    keys: str  # the indexer's


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    architectures: tuple[str, ...]
    quantised: Mapping[str, tuple[str, str]]  # for each --kv-cache-dtype, the formats of tokens and entries
    index_formats: Mapping[str, str]  # for each indexer_kv_dtype

    def formats(self, config: VllmConfig) -> Formats:
        name, dtype = config.cache_config.cache_dtype, config.model_config.dtype
        if name == "auto" and (dtype == torch.float32 or name not in self.quantised):
            name = str(dtype).removeprefix("torch.")
        tokens, entries = (_FLOAT_FORMATS[name],) * 2 if name in _FLOAT_FORMATS else self.quantised[name]
        return Formats(tokens, entries, self.index_formats[config.attention_config.indexer_kv_dtype])


V4 = Family(
    "DeepSeek V4",
    ("DeepseekV4ForCausalLM", "DeepSeekV4MTPModel"),
    dict.fromkeys(("auto", *_FP8_NAMES), ("fp8_ds_v4", "fp8_ds_v4")),
    {"auto": "fp8_index", "mxfp4": "fp4_index", **_INDEX_FORMATS},
)
V41 = Family(
    "DeepSeek V4.1",
    ("DeepseekV41ForCausalLM",),
    dict.fromkeys(("auto", "fp8", "fp8_e4m3", "nvfp4_ds_mla"), ("fp8_ds_v41", "fp4_ds_v41"))
    | {"fp8_ds_mla": V4.quantised["fp8_ds_mla"]},
    {**V4.index_formats, "auto": "fp4_index"},
)
GLM5NEXT = Family(
    "GLM5Next",
    ("Glm5NextForConditionalGeneration", "Glm5NextForCausalLM", "Glm5NextMTPModel"),
    dict.fromkeys(_FP8_NAMES, ("fp8_ds_mla_nope", "fp8_ds_mla_nope")),
    {"auto": "fp8_index", **_INDEX_FORMATS},
)
FAMILIES = (V4, V41, GLM5NEXT)


def family_of(config: VllmConfig) -> Family | None:
    return next((each for each in FAMILIES if config.model_config.architecture in each.architectures), None)


def unserved(family: Family, config: VllmConfig) -> Iterator[str]:
    cache, parallel, index_dtype = config.cache_config, config.parallel_config, config.attention_config.indexer_kv_dtype
    in_use = {
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in ("auto", *_FLOAT_FORMATS, *family.quantised),
        f"indexer_kv_dtype {index_dtype}": index_dtype not in family.index_formats,
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        f"a --block-size that is no multiple of {BLOCK_MULTIPLE}": (
            cache.user_specified_block_size and cache.block_size % BLOCK_MULTIPLE
        ),
        "--disable-hybrid-kv-cache-manager": config.scheduler_config.disable_hybrid_kv_cache_manager,
        "attention in both directions within an image": config.model_config.is_mm_prefix_lm,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1 and family is not V4,
        "torch.compile of the whole model": config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE,
        "the decode_backend latency_specialized": _extras(config).get("decode_backend") == "latency_specialized",
    }
    if family is GLM5NEXT:
        model, media = config.model_config.hf_text_config, config.model_config.multimodal_config
        layers = zip(model.layer_types, model.indexer_types, strict=True)
        in_use |= {
            "images and videos (--language-model-only turns them off)": (
                media is not None and any(map(media.get_limit_per_prompt, ("image", "video")))
            ),
            "attention without an indexer": model.index_topk is None,
            "rotated attention": model.qk_rope_head_dim > 0,
            # vLLM would give such a layer an indexer, for which the checkpoint has no weights.
            "layers that share picks": any(kind != "linear_attention" and picks == "shared" for kind, picks in layers),
        }
    yield from (f"{feature} with {family.name}" for feature, is_used in in_use.items() if is_used)


def set_defaults(family: Family, config: VllmConfig) -> None:
    """Turns off what vLLM does unasked, and which would go round the plugin's layers."""
    if family is V41 and config.cache_config.swa_bounded_replay:
        config.cache_config.swa_bounded_replay = False
        _log.info_once("sieveops turns swa_bounded_replay off: it caches the sliding windows with their prefixes")
    if family is GLM5NEXT:
        config.additional_config = {**_extras(config), "decode_backend": "stock"}


def _extras(config: VllmConfig) -> dict[str, object]:
    return config.additional_config if isinstance(config.additional_config, dict) else {}
