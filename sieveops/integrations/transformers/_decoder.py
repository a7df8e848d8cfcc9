"""Describes each forward pass of a language model to its layers.

A model hands ready-made masks to its layers untouched, and a `Step` travels to them in their place.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV32Model, DynamicCache, StaticCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from sieveops.integrations.transformers._architectures import architecture_of
from sieveops.integrations.transformers._cache import PagedLayer
from sieveops.integrations.transformers._indexer_loss import loss_of
from sieveops.integrations.transformers._modules import is_stock
from sieveops.integrations.transformers._step import Step, require, step_in

# Every architecture has these, in this order. The cache's name depends on the release.
_ARGUMENTS = list(inspect.signature(DeepseekV32Model.forward).parameters)[1:-1]
_CACHE_NAMES = ("cache", "past_key_values")
_CACHE = next(name for name in _CACHE_NAMES if name in _ARGUMENTS)


def is_attention(module: Any) -> bool:
    has_projection = hasattr(module, "kv_b_proj") or hasattr(module, "o_a_proj")
    return has_projection and any(is_stock(kind) for kind in type(module).__mro__)


def run_step(decoder: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = begin_step(decoder, args, kwargs) or (args, kwargs)
    output = forward(*args, **kwargs)
    end_step(decoder, args, kwargs, output)
    return output


def begin_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]] | None:
    """The arguments for the stock forward pass, or None to leave them as they are."""
    config, kwargs = decoder.config, {**dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}
    tokens = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    mask = kwargs.get("attention_mask")
    if tokens is None or not hasattr(decoder, "_sieveops_fp8") or step_in(mask) is not None:
        return None

    def option(name: str, default: Any = None) -> Any:
        return getattr(config, name, default) if kwargs.get(name) is None else kwargs[name]

    if option("output_attentions"):
        raise ValueError("output_attentions is not available on sieveops, which never forms the attention weights")
    if not option("is_causal", True):
        raise ValueError("is_causal=False is not available on sieveops, whose indexer is causal")
    if decoder.training and config.attention_dropout:
        raise ValueError(
            "attention dropout is not available on sieveops: set config.attention_dropout = 0, or call model.eval()"
        )
    for attention in (layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")):
        if "forward" not in attention.__dict__ and is_attention(attention):
            raise ValueError("an attention module was replaced after enable(model): call that again")
    given = [kwargs.pop(name, None) for name in _CACHE_NAMES]
    cache = given[1] if given[0] is None else given[0]
    is_checkpointed = getattr(decoder, "gradient_checkpointing", False) and decoder.training and torch.is_grad_enabled()
    if cache is None and option("use_cache") and not is_checkpointed:
        cache = DynamicCache(config=config)
    _refuse_packing(kwargs, cache)

    layers, loss = {} if cache is None else _adopt(cache, config), loss_of(decoder)
    step = Step(tokens, mask, layers, decoder._sieveops_fp8, loss is not None)
    if loss is not None:
        loss.latest = None
    masks: dict[str, Any] = dict.fromkeys(config.layer_types, step)
    if "linear_attention" in masks:  # these layers stay stock, and like theirs this mask covers a prefill's new tokens
        is_masked = mask is not None and tokens.shape[1] > 1
        masks["linear_attention"] = step.rows_on(tokens.device).is_token if is_masked else None
    if architecture_of(decoder).compressed and kwargs.get("position_ids") is None:  # V4 does not count padding
        kwargs["position_ids"] = (step.rows_on(tokens.device).lengths.long() - 1).clamp(min=0)
    return (), {**kwargs, "attention_mask": masks, _CACHE: cache}


def end_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    step = step_in(kwargs.get("attention_mask"))
    if step is None:
        return
    if (loss := loss_of(decoder)) is not None and (latest := step.indexer_loss()) is not None:
        if decoder.training and not latest.requires_grad:
            raise ValueError(
                "indexer_loss is set, but no indexer has a weight that requires a gradient: "
                "unfreeze them, or name their projections in peft's target_modules"
            )
        loss.latest = latest
    step.commit()


def mask_for_generate(config: Any, attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
    """What `generate` passes with a static cache: still a padding mask, but of one shape, so that it compiles once."""
    (cache,) = (kwargs[name] for name in _CACHE_NAMES if name in kwargs)
    layers = list(_adopt(cache, config.get_text_config()).values())
    for layer in layers:
        layer.leave_graph_memory()
    capacity = layers[0].capacity
    if attention_mask is None or capacity is None:
        return attention_mask
    return torch.nn.functional.pad(attention_mask, (0, capacity - attention_mask.shape[1]))


def _refuse_packing(kwargs: dict[str, Any], cache: Any) -> None:
    message = (
        "packed sequences and continuous batching are not available on sieveops: "
        "pad the batch and pass an attention_mask"
    )
    require(kwargs.get("cu_seq_lens_q") is None, message)
    positions = kwargs.get("position_ids")
    # With neither a mask nor a cache, positions that restart mark packed sequences. An image's have three axes.
    if cache is None and kwargs.get("attention_mask") is None and positions is not None and positions.dim() == 2:
        require((positions.diff() == 1).all(), message)


def _adopt(cache: Any, config: Any) -> dict[int, PagedLayer]:
    """The cache's attention layers, after making them ours in place, so that the caller's own object fills up."""
    if not isinstance(cache, (DynamicCache, StaticCache)) or cache.offloading:
        kind = "an offloaded one" if getattr(cache, "offloading", False) else type(cache).__name__
        raise ValueError(f"sieveops keeps its own paged cache, in a DynamicCache or a StaticCache; got {kind}")
    layers: list[Any] = cache.layers or DynamicCache(config=config).layers
    found: dict[int, Any] = {
        index: each for index, each in enumerate(layers) if not isinstance(each, LinearAttentionCacheLayerMixin)
    }
    if all(isinstance(layer, PagedLayer) for layer in found.values()):
        return found
    stock = [layer for layer in found.values() if hasattr(layer, "get_seq_length")]
    for layer in stock:
        require(layer.get_seq_length() == 0, "the cache was filled without sieveops: start from an empty one")
    # A static window alone does not tell how many tokens may come.
    limits = [
        getattr(layer, "max_compression_len", 0 if layer.is_sliding else getattr(layer, "max_cache_len", 0))
        for layer in stock
    ]
    record_past = any(getattr(layer, "record_past", False) for layer in layers)
    ours = {index: PagedLayer(max(limits) or None, record_past) for index in found}
    first, *followers = ours.values()
    first.followers = followers
    cache.layers = [ours.get(index, layer) for index, layer in enumerate(layers)]
    return ours
