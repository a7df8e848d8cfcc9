"""Carries the indexers' loss from a language model's layers to its loss function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel


class IndexerLoss:
    """A language model holds one while its indexers are trained.

    Attributes:
        latest: that of its latest forward pass, if that could be trained on.
    """

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.latest: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexerLoss, (self.weight,)  # a tensor with a graph cannot be copied


def loss_of(decoder: Any) -> IndexerLoss | None:
    return getattr(decoder, "_sieveops_indexer_loss", None)


def set_indexer_loss(model: Any, decoders: list[Any], weight: float) -> None:
    """A weight of 0 takes it out."""
    for decoder in decoders:
        vars(decoder).pop("_sieveops_indexer_loss", None)
        if weight:
            decoder._sieveops_indexer_loss = IndexerLoss(weight)
    for head in model.modules():
        if not isinstance(head, PreTrainedModel) or head.base_model is head:
            continue
        if isinstance(added := vars(head).get("_loss_function"), _WithIndexerLoss):
            head.loss_function = added.own_loss
            if added.is_default:
                del head._loss_function
        if weight and (own := [each for each in head.modules() if loss_of(each)]):
            head.loss_function = _WithIndexerLoss(head.loss_function, own, "_loss_function" not in vars(head))


class _WithIndexerLoss:
    def __init__(self, own_loss: Callable[..., Tensor], decoders: list[Any], is_default: bool) -> None:
        self.own_loss, self._decoders, self.is_default = own_loss, decoders, is_default

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.own_loss(logits, labels, *args, **kwargs)
        share = torch.as_tensor(_share_of_batch(labels, **kwargs), device=loss.device)
        for each in map(loss_of, self._decoders):
            if each is not None and each.latest is not None:
                loss = loss + each.weight * each.latest.to(loss.device) * share
        return loss


def _share_of_batch(
    labels: Tensor,
    num_items_in_batch: Any = None,
    shift_labels: Tensor | None = None,
    ignore_index: int = -100,
    **_: Any,
) -> Any:
    """`Trainer` adds up the losses of a batch's parts, each of which it has weighted by its number of labels."""
    if num_items_in_batch is None:
        return 1
    return ((labels[..., 1:] if shift_labels is None else shift_labels) != ignore_index).sum() / num_items_in_batch
