"""Puts our attention into a model, and takes it out again.

The stock attention hook sees only keys and values expanded per head, so each attention module's `forward` is replaced.
"""

from functools import partial, update_wrapper
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import GenerationMixin

from sieveops._data import checks as check
from sieveops._data.formats import FORMATS
from sieveops.integrations.transformers._architectures import ARCHITECTURES, architecture_of
from sieveops.integrations.transformers._attention import attend
from sieveops.integrations.transformers._decoder import begin_step, end_step, is_attention, mask_for_generate, run_step
from sieveops.integrations.transformers._indexer_loss import loss_of, set_indexer_loss
from sieveops.integrations.transformers._layer import FP8_FORMATS
from sieveops.integrations.transformers._modules import has_own_forward, is_stock

Model = TypeVar("Model", bound=nn.Module)

_begin_step, _end_step = begin_step, end_step  # the hooks of a model that the first release pickled


def enable(model: Model, *, fp8: bool = False, indexer_loss: float = 0.0) -> Model:
    """Makes a transformers model use our indexer, absorbed sparse attention and paged cache. Returns it.

    The model is changed in place. Its weights, and so its checkpoints, stay as they are. It can be trained, and
    a training pass computes the very values that serving does.

    Args:
        model: one with an indexer and one shared KV head, such as DeepSeek V3.2 or V4, GLM-5 or Hy4.
        fp8: keep the latents and index keys in fp8, which nearly halves the cache and is faster. By default they are
            kept in the model's dtype. Calling `enable` again changes this for new caches.
        indexer_loss: the weight with which the indexers' KL loss is added to the loss that the model returns for
            `labels`. At 0 the indexers get no gradient, as in the stock model.
    """
    decoders = _decoders(model)
    if (indexer_loss := check.finite("indexer_loss", indexer_loss)) < 0:
        raise ValueError(f"indexer_loss is a weight, and must be at least 0; got {indexer_loss}")
    if indexer_loss and not any(getattr(each, "indexer", None) is not None for each in model.modules()):
        raise ValueError("indexer_loss is set, but no layer of this model has an indexer")
    layers = [layer for decoder in decoders for layer in _layers_to_take(decoder)]
    if fp8:
        for attention in filter(is_attention, model.modules()):
            _check_fp8_widths(attention)

    for attention in layers:
        setattr(attention, _forward_name(attention), partial(attend, attention))
    for decoder in decoders:
        if not hasattr(decoder, "_sieveops_fp8"):
            name = _forward_name(decoder)
            stock = getattr(decoder, name)
            setattr(decoder, name, update_wrapper(partial(run_step, decoder, stock), stock))
        decoder._sieveops_fp8 = bool(fp8)
    for generator in _generators(model):
        generator.create_masks_for_generate = mask_for_generate
    set_indexer_loss(model, decoders, indexer_loss)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, if it was called, and returns the model. A cache that was filled before cannot be continued."""
    decoders = [decoder for decoder in _decoders(model) if hasattr(decoder, "_sieveops_fp8")]
    layers = [each for decoder in decoders for each in decoder.modules() if is_attention(each)]
    for attention in layers:
        if has_own_forward(attention, _forward_name(attention)) and not _runs(attention, attend):
            raise ValueError(f"layer {attention.layer_idx}'s attention was patched after enable: undo that first")

    for attention in layers:
        _restore(attention, type(attention).forward.__get__(attention))
    for decoder in decoders:
        if _runs(decoder, run_step):  # under a later patch it stays, and does nothing
            _restore(decoder, getattr(decoder, _forward_name(decoder)).args[1])
        del decoder._sieveops_fp8
    for generator in _generators(model):
        if vars(generator).get("create_masks_for_generate") is mask_for_generate:
            del generator.create_masks_for_generate
    set_indexer_loss(model, decoders, 0)
    return model


def indexer_loss(model: nn.Module) -> Tensor:
    """The indexers' KL loss in the model's latest forward pass, before its weight: the mean over layers and tokens.

    Log it, or add it to a loss of your own. One that the model returns for `labels` already includes it.
    """
    losses = [loss.latest for loss in map(loss_of, _decoders(model)) if loss is not None]
    if not losses:
        raise ValueError("the indexers are frozen: call enable(model, indexer_loss=1.0) before the forward pass")
    if not (found := [loss for loss in losses if loss is not None]):
        raise ValueError(
            "there is no indexer loss: the latest forward pass must have autograd on, and continue no cache"
        )
    return sum(found[1:], found[0])


def _decoders(model: Any) -> list[Any]:
    def is_decoder(module: Any) -> bool:
        is_shaped = hasattr(module, "layers") and hasattr(module, "embed_tokens")
        return is_shaped and any(map(is_stock, type(module).__mro__)) and module.config.model_type in ARCHITECTURES

    if isinstance(model, nn.Module) and (decoders := list(filter(is_decoder, model.modules()))):
        return decoders
    served = [name.removesuffix("_text") for name in ARCHITECTURES]
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type in served:
        raise TypeError(f"model must be built from transformers' own {model_type} code, got {type(model).__name__}")
    raise TypeError(
        f"model must be a transformers model of type {', '.join(served)}; "
        f"got {type(model).__name__}{f' of type {model_type}' if model_type else ''}"
    )


def _generators(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, GenerationMixin)]


def _layers_to_take(decoder: Any) -> list[Any]:
    """The attention modules that are not ours yet. One with a forward pass of its own is refused."""
    layers = []
    for index, (layer, kind) in enumerate(zip(decoder.layers, decoder.config.layer_types, strict=False)):
        found = list(filter(is_attention, layer.modules()))
        if not found and kind != "linear_attention":
            raise TypeError(f"layer {index} must hold transformers' own attention module, and has none")
        for attention in found:
            is_patched = has_own_forward(attention, _forward_name(attention))
            if is_patched and hasattr(decoder, "_sieveops_fp8"):
                continue
            forward = type(attention).forward
            if is_patched or not (is_stock(forward) and is_stock(getattr(attention, "expand_kv", forward))):
                raise TypeError(
                    f"layer {index}'s attention has a forward pass of its own, which sieveops would replace"
                )
            layers.append(attention)
    return layers


def _forward_name(module: Any) -> str:
    """accelerate, which serves `device_map`, wraps `forward` and keeps the original under another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _runs(module: Any, function: Any) -> bool:
    return getattr(getattr(module, _forward_name(module)), "func", None) is function


def _restore(module: Any, forward: Any) -> None:
    setattr(module, _forward_name(module), forward)
    if not has_own_forward(module):
        del module.forward


def _check_fp8_widths(attention: Any) -> None:
    config = attention.config
    if architecture_of(attention).compressed:
        widths = (attention.head_dim - config.qk_rope_head_dim, config.qk_rope_head_dim)
    elif getattr(attention, "sliding_window", None):
        return  # a window is small, and stays in the model's dtype
    else:
        widths = (attention.kv_lora_rank, attention.qk_rope_head_dim)
    if widths not in FP8_FORMATS or config.index_head_dim not in FORMATS["fp8_index"].dims:
        raise ValueError(
            "fp8=True needs kv_lora_rank 512 with qk_rope_head_dim 64 or 0 (for V4, rows of 448 and 64), and "
            f"index_head_dim 32, 64 or 128; got {widths[0]}, {widths[1]} and {config.index_head_dim}"
        )
