"""The inference ops that write a layer's keys and queries, with gradients.

Each gives the very values that the op does, so a training pass picks the keys that serving would. Where nothing needs a
gradient, each is the op alone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import sieveops as so
from sieveops._autograd import refuse_second_derivative

_LEFT_OUT = torch.finfo(torch.float32).min  # as a gate; -inf would give NaN in a pool with no member


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


class Keys(NamedTuple):
    """A cache, and its rows as fp32 `[slots, dim]` if a gradient must pass from them to what was stored."""

    cache: so.PagedCache
    tracked: Tensor | None = None

    def rows(self) -> Tensor:
        if self.tracked is not None:
            return self.tracked
        slots = torch.arange(self.cache.num_slots, dtype=torch.int32, device=self.cache.device)
        return so.gather(self.cache, slots, dtype=torch.float32)

    def to(self, device: torch.device) -> "Keys":
        if self.cache.device == device:
            return self
        cache = so.PagedCache(self.cache.format, *(plane.to(device) for plane in self.cache.planes))
        return Keys(cache, None if self.tracked is None else self.tracked.to(device))


def store(
    cache: so.PagedCache,
    values: Tensor,
    slots: Tensor,
    *,
    rope: Tensor | None = None,
    norm: so.Norm | None = None,
    rotary: so.Rotary | None = None,
) -> Keys:
    """The gradient passes straight through the format's rounding."""
    with torch.no_grad():
        so.store(cache, values, slots, rope=rope, norm=norm, rotary=rotary)
    if not needs_gradient(values, rope, *_learnable(norm, rotary)):
        return Keys(cache)
    rows = values if rope is None else torch.cat((values, rope), 1)
    if norm is not None or rotary is not None:
        rows = transform(rows, norm=norm, rotary=rotary)
    zeros = torch.where(slots[:, None] >= 0, _zeros_with_gradient(rows.float()), 0)
    return Keys(cache, Keys(cache).rows().index_add(0, slots.clamp(min=0), zeros))


def pool(values: Tensor, gates: Tensor, indices: Tensor, bias: Tensor) -> Tensor:
    with torch.no_grad():
        pooled = so.pool(values, gates, indices, bias=bias)
    if not needs_gradient(values, gates, bias):
        return pooled
    members = indices.clamp(0, len(values) - 1)
    logits = (gates[members].float() + bias).masked_fill((indices != members)[..., None], _LEFT_OUT)
    return pooled + _zeros_with_gradient((logits.softmax(1) * values[members]).sum(1)).to(pooled.dtype)


def transform(x: Tensor, *, norm: so.Norm | None = None, rotary: so.Rotary | None = None) -> Tensor:
    if not needs_gradient(x, *_learnable(norm, rotary)):
        return so.transform(x, norm=norm, rotary=rotary)
    return _Transform.apply(x, *_learnable(norm, rotary), norm, rotary)  # type: ignore[no-any-return]


def _learnable(norm: so.Norm | None, rotary: so.Rotary | None) -> tuple[Tensor | None, ...]:
    """Mistral Large 4 learns its rotary frequencies."""
    return *((None, None) if norm is None else (norm.weight, norm.bias)), None if rotary is None else rotary.table


class _Transform(torch.autograd.Function):
    """It saves at most its input, where PyTorch's own ops would save several fp32 copies of every head's query."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, table: Any, norm: Any, rotary: Any) -> Tensor:
        ctx.learns_table = table is not None and table.requires_grad
        is_needed = norm is not None or ctx.learns_table
        ctx.save_for_backward(
            x if is_needed else None, weight, bias, table, None if rotary is None else rotary.positions
        )
        ctx.norm = None if norm is None else {"eps": norm.eps, "center": norm.center}
        ctx.rotary = None if rotary is None else (rotary.offset, rotary.interleaved, rotary.inverse)
        return so.transform(x, norm=norm, rotary=rotary)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, bias, table, positions = ctx.saved_tensors
        norm = None if ctx.norm is None else so.Norm(weight, bias, **ctx.norm)
        grad_weight = grad_bias = grad_table = None
        if ctx.rotary is not None:
            offset, interleaved, inverse = ctx.rotary
            back = so.Rotary(table, positions, offset=offset, interleaved=interleaved, inverse=not inverse)
            if ctx.learns_table:
                grad_table = _table_gradient(x if norm is None else so.transform(x, norm=norm), back, grad)
            grad = so.transform(grad, rotary=back)
        if norm is not None:
            grad, grad_weight, grad_bias = _norm_gradients(x, norm, grad)
        return grad, grad_weight, grad_bias, grad_table, None, None


def _table_gradient(x: Tensor, back: so.Rotary, grad: Tensor) -> Tensor:
    """For the rotation of x that `back` undoes."""

    def pairs(rows: Tensor) -> tuple[Tensor, ...]:
        turned = rows.narrow(-1, back._start(rows.shape[-1]), back.table.shape[1]).float()
        turned = turned if turned.dim() == 3 else turned[:, None]
        return turned.unflatten(2, (-1, 2)).unbind(3) if back.interleaved else turned.chunk(2, 2)

    (a, b), (grad_a, grad_b) = pairs(x), pairs(grad)
    grad_cos, grad_sin = (grad_a * a + grad_b * b).sum(1), (grad_b * a - grad_a * b).sum(1)
    by_row = torch.cat((grad_cos, grad_sin if back.inverse else -grad_sin), 1).to(back.table.dtype)
    return torch.zeros_like(back.table).index_add_(0, back.positions, by_row)


def _norm_gradients(x: Tensor, norm: so.Norm, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Those of x, the weight and the bias."""
    weight, bias, count = norm.weight, norm.bias, norm._count(x.shape[-1])
    normed, grad_normed = x[..., :count].float(), grad[..., :count].float()
    if norm.center:
        normed = normed - normed.mean(-1, keepdim=True)
    factor = (normed.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    normed = normed * factor
    grad_bias = None if bias is None else grad_normed.flatten(0, -2).sum(0).to(bias.dtype)
    grad_weight = None if weight is None else (grad_normed * normed).flatten(0, -2).sum(0).to(weight.dtype)
    if weight is not None:
        grad_normed = grad_normed * weight
    grad_x = factor * (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True))
    if norm.center:
        grad_x = grad_x - grad_x.mean(-1, keepdim=True)
    return torch.cat((grad_x.to(x.dtype), grad[..., count:]), -1), grad_weight, grad_bias


def _zeros_with_gradient(formula: Tensor) -> Tensor:
    """Adding them to an op's result gives it the formula's gradient."""
    return formula - formula.detach()
