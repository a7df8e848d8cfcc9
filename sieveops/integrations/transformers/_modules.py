"""What may be done with a model's modules, other than calling them as the stock model does.

Hooks, adapters and other wrappers come and go at any time, so each question is asked again in every pass.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import sieveops as so
from sieveops._torch_internals import has_backward_hooks, has_forward_hooks, has_global_forward_hooks
from sieveops.integrations.transformers._gradients import transform

ByRows = Callable[[slice], Tensor]


def is_stock(kind: Any) -> bool:
    """Whether a class or a function is part of one of transformers' own models."""
    return bool(kind.__module__.startswith("transformers.models."))


def has_own_forward(module: nn.Module, name: str = "forward") -> bool:
    """Whether this instance has been given another function than its class's."""
    if name not in module.__dict__:
        return False
    forward = module.__dict__[name]
    return not (isinstance(forward, MethodType) and forward.__func__ is type(module).forward)


def is_hooked(module: nn.Module) -> bool:
    is_watched = has_forward_hooks(module) or (torch.is_grad_enabled() and has_backward_hooks(module))
    return is_watched or has_global_forward_hooks() or has_own_forward(module)


def is_plain_weight(weight: Any, like: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.device == like.device and weight.dtype.itemsize > 1


def require_unwrapped(module: Any, name: str) -> Any:
    """Returns a module whose forward pass our ops replace, so that whatever wraps it would be lost."""
    is_placed = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"  # by `device_map`
    is_patched = has_own_forward(module, "_old_forward" if is_placed else "forward")
    if not is_stock(type(module)) or has_forward_hooks(module) or is_patched:
        raise ValueError(
            f"{name} has a hook or a wrapper ({type(module).__name__}), which sieveops would bypass: "
            "remove it, or call disable(model)"
        )
    return module


def parameter(module: Any, name: str, like: Tensor) -> Tensor:
    """A weight of a module that is never called, even if `device_map` has offloaded it."""
    weight: Tensor = getattr(module, name)
    if weight.is_meta and hasattr(module, "_hf_hook"):
        weight = module._hf_hook.weights_map[name].to(weight.dtype)
    return weight.to(like.device)


def as_norm(module: Any, like: Tensor) -> so.Norm | None:
    """The norm for an op to apply in the module's place, if that is all that calling it would do."""
    kind, weight = type(module), getattr(module, "weight", None)
    if is_hooked(module) or not (weight is None or is_plain_weight(weight, like)):
        return None
    if kind is nn.LayerNorm:
        return so.Norm(weight, module.bias, eps=module.eps, center=True)
    if kind.__name__ in _RMS_NORMS and is_stock(kind):
        return so.Norm(weight, eps=module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps)
    return None


# Other models' norms of such a name differ, as by adding 1 to the weight.
_FAMILIES = ("AXK2", "DeepseekV32", "DeepseekV4", "DeepseekV4Unweighted", "Dots3Note", "Glm5NextText", "GlmMoeDsa")
_RMS_NORMS = tuple(f"{family}RMSNorm" for family in (*_FAMILIES, "HYV4", "HYV4VL", "MistralLarge4"))


def defer_norm(module: Any, x: Tensor) -> tuple[Tensor, so.Norm | None]:
    """For `x [requests, tokens, dim]`: its flat rows and the norm still to apply, or None if the module was called."""
    norm = as_norm(module, x)
    if norm is not None:
        return x.flatten(0, 1), norm
    if isinstance(module, nn.LayerNorm):  # Hy4 keeps its own in fp32
        return module(x.to(module.weight.dtype)).to(x.dtype).flatten(0, 1), None
    return module(x).flatten(0, 1), None


def apply_norm(module: Any, x: Tensor) -> Tensor:
    rows, norm = defer_norm(module, x)
    return (rows if norm is None else transform(rows, norm=norm)).unflatten(0, x.shape[:2])


def takes_flat_rows(module: nn.Module) -> bool:
    """Whether a projection surely treats every token alike. An adapter or a hook may go by request or position."""
    kind = type(module)
    return (kind is nn.Linear or kind.__module__.startswith("transformers.")) and not is_hooked(module)


def by_rows(module: nn.Module, x: Tensor) -> ByRows:
    """A projection of `x [requests, tokens, dim]` for runs of flat rows, made a run at a time where that is safe."""
    if takes_flat_rows(module):
        flat = x.flatten(0, 1)
        return lambda rows: module(flat[rows])
    whole = module(x).flatten(0, 1)
    return lambda rows: whole[rows]
