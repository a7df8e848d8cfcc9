"""MLA's `kv_b_proj` as matrices: its key half is absorbed into the queries, and its value half meets the result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sieveops._data.chunks import runs
from sieveops.integrations.transformers._gradients import needs_gradient
from sieveops.integrations.transformers._modules import is_hooked, is_plain_weight
from sieveops.integrations.transformers._step import Chunk, require

# How far rounding may take a token's keys and values from the matrix's, as a relative L2 error.
_ROUNDING = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-3}
_QUANTIZED_ROUNDING = 7e-2  # a quantised module may round its input to 8 bits
_TOKENS_PER_CHECK = 2048


class Expansion:
    def __init__(self, attention: Any, like: Tensor, latents: Callable[[], Tensor]) -> None:
        """`latents` gives the step's own, as `[requests, tokens, rank]`."""
        linear, key_dim = attention.kv_b_proj, attention.qk_nope_head_dim
        is_matrix = type(linear) is nn.Linear and linear.bias is None and is_plain_weight(linear.weight, like)
        matrices = linear.weight[None] if is_matrix and not is_hooked(linear) else _measure(attention, latents())
        matrices = matrices.unflatten(1, (-1, key_dim + attention.v_head_dim))
        self._to_keys, self._to_values = matrices[:, :, :key_dim], matrices[:, :, key_dim:].mT

    def absorb(self, queries: Tensor, chunk: Chunk) -> Tensor:
        return _per_head(queries, self._to_keys, chunk)

    def values(self, latents: Tensor, chunk: Chunk) -> Tensor:
        return _per_head(latents, self._to_values, chunk)


def _measure(attention: Any, latents: Tensor) -> Tensor:
    """The `[1 or requests, out, rank]` matrices that an adapted, quantised, sharded or offloaded module applies.

    They are what it makes of the identity, and hold only if it does the same to the real latents.
    """
    linear, (requests, _, rank) = attention.kv_b_proj, latents.shape
    if torch.is_grad_enabled() and any(
        isinstance(each, nn.Dropout) and each.training and each.p for each in linear.modules()
    ):
        raise ValueError(
            f"layer {attention.layer_idx}'s kv_b_proj has dropout, which sieveops cannot absorb: "
            "set lora_dropout=0, or exclude_modules=['kv_b_proj']"
        )
    # peft's `adapter_names` gives each request its own adapter, through hooks.
    copies = requests if any(is_hooked(each) for each in linear.modules()) else 1
    identity = torch.eye(rank, dtype=latents.dtype, device=latents.device).repeat(copies, 1, 1, 1)
    transposed = linear(identity)
    _check(attention, transposed, latents)
    return transposed[:, 0].mT


@torch.no_grad()
def _check(attention: Any, transposed: Tensor, latents: Tensor) -> None:
    linear, (requests, tokens, _) = attention.kv_b_proj, latents.shape
    is_quantized = any(_is_quantized(each) for each in (*linear.parameters(), *linear.buffers()))
    tolerance = _QUANTIZED_ROUNDING if is_quantized else _ROUNDING[transposed.dtype]
    for run in runs(tokens, max(_TOKENS_PER_CHECK // requests, 1)):
        given = latents[:, None, run]
        wanted = (given.to(transposed.dtype) @ transposed).float()
        error = (linear(given.clone()) - wanted).norm(dim=-1)
        require(
            ~(error > tolerance * wanted.norm(dim=-1)).any(),
            f"layer {attention.layer_idx}'s kv_b_proj, with its hooks and wrappers, does more than multiply by a "
            "matrix, so sieveops cannot absorb it: remove them, or call disable(model)",
        )


def _is_quantized(weight: Tensor) -> bool:
    """A subclass, such as torchao's, shows the dtype that it stands for."""
    return weight.dtype.itemsize == 1 or not weight.is_floating_point() or type(weight) not in (Tensor, nn.Parameter)


def _per_head(vectors: Tensor, matrices: Tensor, chunk: Chunk) -> Tensor:
    """`[rows, heads, m]` times `[1 or requests, heads, m, n]`."""
    matrices = matrices.to(vectors.dtype)
    if len(matrices) > 1:
        own = matrices[chunk.requests]
        return torch.einsum("bthm,bhmn->bthn", vectors.unflatten(0, (len(own), -1)), own).flatten(0, 1)
    if torch.compiler.is_compiling():  # which takes no strided `out`
        return torch.bmm(vectors.transpose(0, 1), matrices[0]).transpose(0, 1).contiguous()
    out = vectors.new_empty((*vectors.shape[:2], matrices.shape[3]))
    if needs_gradient(vectors, matrices):  # autograd takes no `out`; this is the same product
        out.transpose(0, 1).baddbmm_(vectors.transpose(0, 1), matrices[0], beta=0)
    else:
        torch.bmm(vectors.transpose(0, 1), matrices[0], out=out.transpose(0, 1))
    return out
