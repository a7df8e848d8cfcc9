"""The function that takes the place of an attention module's `forward`."""

from typing import Any

import torch
from torch import Tensor

from sieveops.integrations.transformers._architectures import architecture_of
from sieveops.integrations.transformers._compressed import CompressedLayer
from sieveops.integrations.transformers._layer import PLAIN_FORMATS
from sieveops.integrations.transformers._mla import LatentLayer
from sieveops.integrations.transformers._step import step_in


def attend(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    *,
    position_ids: Tensor | None = None,
    prev_topk_indices: Any = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    step, traits = step_in(attention_mask), architecture_of(module)
    if step is None:
        raise ValueError("on sieveops a layer runs only within a call of its whole model, as model(...)")
    if hidden_states.dtype not in PLAIN_FORMATS:
        raise TypeError(f"the model must be in bf16, fp16 or fp32 on sieveops, got {hidden_states.dtype}")
    kind = CompressedLayer if traits.compressed else LatentLayer
    with torch.set_grad_enabled(torch.is_grad_enabled() and step.is_first):
        out, picks = kind(module, hidden_states, step, position_embeddings, position_ids).run(prev_topk_indices)
    if torch.is_grad_enabled() and not step.is_first:
        out = _NoBackward.apply(out, *(each for each in (hidden_states, *module.parameters()) if each.requires_grad))
    return (out, None, picks) if traits.hands_on_picks else (out, None)


# An op, so that a compiled model raises when its backward pass runs, and not when that is traced.
@torch.library.custom_op("sieveops_transformers::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "a pass that continues a cache cannot be trained on sieveops, as cached tokens get no gradient: "
        "pass the whole sequence, with no cache"
    )


_refuse_backward.register_fake(lambda gradient: gradient.new_empty(()))


class _NoBackward(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, yet never yields a gradient that silently lacks the cache's share."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        ctx.sources = [(each.shape, each.dtype) for each in sources]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse_backward(gradients[0])
        return (None, *(refusal.to(dtype).expand(shape) for shape, dtype in ctx.sources))
