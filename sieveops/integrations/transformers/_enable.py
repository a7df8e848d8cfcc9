"""Puts our attention into a model, and describes each forward pass to it.

The stock attention hook sees only keys and values expanded per head, so each attention module's `forward` is
replaced. The model hands a ready-made mask to its layers untouched, and a `Step` travels to them in its place.
"""

import inspect
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sieveops._data.formats import FORMATS
from sieveops.integrations.transformers._attention import attend
from sieveops.integrations.transformers._cache import PagedLayer, adopt
from sieveops.integrations.transformers._step import Step

Model = TypeVar("Model", bound=nn.Module)

_MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")
_CACHE_NAMES = ("cache", "past_key_values")  # the argument's new and old names


def enable(model: Model, *, fp8: bool = False) -> Model:
    """Makes a DeepSeek V3.2 or GLM-5 model use our indexer, absorbed sparse attention and paged cache. Returns it.

    The model is changed in place. Its weights, and so its checkpoints, stay as they are. It is then for inference
    only: a backward pass through attention raises.

    Args:
        fp8: keep the latents and index keys in fp8, which nearly halves the cache and is faster. By default they are
            kept in the model's dtype. Calling `enable` again changes this for new caches.
    """
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if not isinstance(model, nn.Module) or model_type not in _MODEL_TYPES:
        raise TypeError(
            f"model must be a transformers model of type {' or '.join(_MODEL_TYPES)}, "
            f"got {type(model).__name__}{f' of type {model_type}' if model_type else ''}"
        )
    decoder: Any = next((each for each in model.modules() if _is_decoder(each)), None)
    if decoder is None:
        raise TypeError(f"model must be built from transformers' own {model_type} code, got {type(model).__name__}")
    if fp8:
        _check_fp8_widths(decoder.config)

    if not hasattr(decoder, "_sieveops_fp8"):
        decoder.register_forward_pre_hook(_begin_step, with_kwargs=True)
        decoder.register_forward_hook(_end_step, with_kwargs=True)
        for layer in decoder.layers:
            attention = layer.self_attn
            # accelerate, which serves `device_map`, wraps `forward` and keeps the original under this name.
            name = "_old_forward" if hasattr(attention, "_old_forward") else "forward"
            setattr(attention, name, partial(attend, attention))
    decoder._sieveops_fp8 = bool(fp8)
    return model


def _is_decoder(module: nn.Module) -> bool:
    is_stock = any(each.__module__.startswith("transformers.models.") for each in type(module).__mro__)
    return is_stock and hasattr(module, "layers") and hasattr(module, "rotary_emb")


def _check_fp8_widths(config: Any) -> None:
    widths = (config.kv_lora_rank, config.qk_rope_head_dim, config.index_head_dim)
    if widths[:2] != (512, 64) or widths[2] not in FORMATS["fp8_index"].dims:
        raise ValueError(
            "fp8=True needs kv_lora_rank 512, qk_rope_head_dim 64 and index_head_dim 32, 64 or 128, "
            f"got {widths[0]}, {widths[1]} and {widths[2]}"
        )


def _begin_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]] | None:
    config, names = decoder.config, list(inspect.signature(type(decoder).forward).parameters)[1:]
    kwargs = {**dict(zip(names, args, strict=False)), **kwargs}
    tokens = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if tokens is None:
        return None  # the model has its own error for this

    def option(name: str, default: Any = None) -> Any:
        return getattr(config, name, default) if kwargs.get(name) is None else kwargs[name]

    if option("output_attentions"):
        raise ValueError("output_attentions is not available on sieveops, which never forms the attention weights")
    if not option("is_causal", True):
        raise ValueError("is_causal=False is not available on sieveops, whose indexer is causal")
    if decoder.training and config.attention_dropout:
        raise ValueError("attention dropout is not available on sieveops, which is inference-only: call model.eval()")
    given = [kwargs.pop(name, None) for name in _CACHE_NAMES]
    cache = next((each for each in given if each is not None), None)
    if cache is None and option("use_cache"):
        cache = DynamicCache(config=config)
    if kwargs.get("cu_seq_lens_q") is not None or (cache is None and _restarts(kwargs)):
        raise ValueError(
            "packed sequences and continuous batching are not available on sieveops: "
            "pad the batch and pass an attention_mask"
        )

    layers: list[PagedLayer] | None = None if cache is None else adopt(cache, config.num_hidden_layers)
    step = Step(tokens, kwargs.get("attention_mask"), layers, decoder._sieveops_fp8)
    kwargs["attention_mask"] = dict.fromkeys(config.layer_types, step)
    kwargs[next(name for name in _CACHE_NAMES if name in names)] = cache
    return (), kwargs


def _restarts(kwargs: dict[str, Any]) -> bool:
    """Whether the positions mark packed sequences, as they may when there is neither a mask nor a cache."""
    positions: Tensor | None = kwargs.get("position_ids")
    return kwargs.get("attention_mask") is None and positions is not None and bool(torch.any(positions.diff() != 1))


def _end_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    next(iter(kwargs["attention_mask"].values())).commit()
