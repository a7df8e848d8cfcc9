"""The forward pass of a DeepSeek V3.2 or GLM-5 attention module, on the module's own weights.

Keys and values stay latent: `kv_b_proj`'s key half is absorbed into the queries, and its value half is applied to the
result. Rows go through in chunks, so a long prefill needs little memory.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import sieveops as so
from sieveops._data.elements import E4M3
from sieveops.integrations.transformers._step import Step

_PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def attend(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any,
    *,
    prev_topk_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    if not isinstance(attention_mask, Step):
        raise ValueError("on sieveops a layer runs only within a call of its whole model, as model(...)")
    if hidden_states.dtype not in _PLAIN_FORMATS:
        raise TypeError(f"the model must be in bf16, fp16 or fp32 on sieveops, got {hidden_states.dtype}")
    if module.indexer is None and prev_topk_indices is None:
        raise ValueError(f"layer {module.layer_idx} reuses an earlier layer's indices, but none has an indexer")
    with torch.no_grad():
        layer = _Pass(module, hidden_states, position_embeddings, attention_mask)
        positions = prev_topk_indices if module.indexer is None else layer.pick()
        assert positions is not None
        out = layer.attend(positions.to(hidden_states.device))
    if torch.is_grad_enabled():
        out = _NoBackward.apply(out, hidden_states, *module.parameters())
    return (out, None, positions) if module.config.model_type == "glm_moe_dsa" else (out, None)


class _Pass:
    """One layer's work on one step's tokens, as flat rows."""

    def __init__(self, module: Any, hidden_states: Tensor, angles: tuple[Tensor, Tensor], step: Step) -> None:
        self._module, self._step, self._shape = module, step, hidden_states.shape
        self._layer, self._rows = step.layer(module.layer_idx), step.rows_on(hidden_states.device)
        self._hidden = hidden_states.flatten(0, 1)
        self._q_residual = module.q_a_layernorm(module.q_a_proj(self._hidden))
        # Each holds its angles twice over.
        self._cos, sin = (
            each[..., : each.shape[-1] // 2].expand(*self._shape[:2], -1).flatten(0, 1)[:, None, None]
            for each in angles
        )
        self._signed_sin = torch.cat((-sin, sin), 2)

    def pick(self) -> Tensor:
        """Stores the index keys, and returns each row's best positions."""
        indexer, hidden = self._module.indexer, self._hidden
        interleaved = self._module.config.model_type == "glm_moe_dsa"
        keys = indexer.k_norm(indexer.wk(hidden))[:, None]
        keys = self._rotate(keys, slice(None), interleaved)[:, 0]
        quantized = so.preferred_formats(hidden.device).index if indexer.head_dim == 128 else "fp8_index"
        cache = self._cache("index", quantized if self._step.fp8 else _PLAIN_FORMATS[hidden.dtype], indexer.head_dim)
        so.store(cache, keys, self._rows.slots)

        stored, scale = cache.layout.values.dtype, indexer.softmax_scale * indexer.n_heads**-0.5
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float() * scale
        positions = hidden.new_empty((len(hidden), indexer.index_topk), dtype=torch.int32)
        for rows, batch in self._rows.chunks:
            q = indexer.wq_b(self._q_residual[rows]).unflatten(1, (-1, indexer.head_dim))
            scoring = self._rotate(q, rows, interleaved), weights[rows]
            if stored in (E4M3, torch.int8):
                scoring = so.quantize_query(*scoring, dtype=stored)
            so.indexer_topk(*scoring, cache, batch, indexer.index_topk, out=positions[rows])
        return positions

    def attend(self, positions: Tensor) -> Tensor:
        """Stores the latents, and returns the layer's output."""
        module, hidden = self._module, self._hidden
        rank, rope_dim, nope_dim = module.kv_lora_rank, module.qk_rope_head_dim, module.qk_nope_head_dim
        latent, rope = module.kv_a_proj_with_mqa(hidden).split((rank, rope_dim), 1)
        cache = self._cache("latent", self._latent_format(), rank + rope_dim)
        rope = self._rotate(rope[:, None], slice(None), True)[:, 0]
        so.store(cache, module.kv_a_layernorm(latent), self._rows.slots, rope=rope)

        expansion = _matrix_of(module.kv_b_proj, rank, hidden).unflatten(0, (-1, nope_dim + module.v_head_dim))
        to_keys, to_values = expansion[:, :nope_dim], expansion[:, nope_dim:]
        outs = []
        for rows, batch in self._rows.chunks:
            q = module.q_b_proj(self._q_residual[rows]).unflatten(1, (-1, nope_dim + rope_dim))
            absorbed = _per_head(q[..., :nope_dim], to_keys)
            q_rope = self._rotate(q[..., nope_dim:], rows, True)
            mixed = so.sparse_attention(
                absorbed, cache, positions[rows], module.scaling, batch=batch, q_rope=q_rope, value_dim=rank
            )
            outs.append(module.o_proj(_per_head(mixed, to_values.mT).flatten(1)))
            del q, absorbed, mixed  # or they would outlive the next chunk's allocations
        return (outs[0] if len(outs) == 1 else torch.cat(outs)).view(self._shape)

    def _latent_format(self) -> str:
        preferred, plain = so.preferred_formats(self._hidden.device).kv, _PLAIN_FORMATS[self._hidden.dtype]
        is_full_size = (self._module.kv_lora_rank, self._module.qk_rope_head_dim) == (512, 64)
        if self._step.fp8:
            return preferred
        return f"{plain}_split" if preferred.endswith("_split") and is_full_size and plain != "fp32" else plain

    def _cache(self, name: str, format: str, dim: int) -> so.PagedCache:
        return self._layer.reserve(name, format, dim, self._step.num_pages, self._step.requests, self._hidden.device)

    def _rotate(self, vectors: Tensor, rows: slice, interleaved: bool) -> Tensor:
        """Rotates the leading entries of `[rows, heads, dim]` in place, and returns the whole."""
        cos, sin = self._cos[rows], self._signed_sin[rows]
        pairs = vectors[..., : 2 * cos.shape[-1]]
        pairs = pairs.unflatten(-1, (-1, 2)).mT if interleaved else pairs.unflatten(-1, (2, -1))
        partners = pairs.flip(-2)
        pairs.mul_(cos).addcmul_(partners, sin)
        return vectors


def _per_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """`[rows, heads, m]` times `[heads, m, n]`, written straight into a contiguous `[rows, heads, n]`."""
    out = vectors.new_empty((*vectors.shape[:2], matrices.shape[2]))
    torch.bmm(vectors.transpose(0, 1), matrices.to(vectors.dtype), out=out.transpose(0, 1))
    return out


def _matrix_of(linear: Any, width: int, like: Tensor) -> Tensor:
    """The `[out, width]` matrix that a module applies, even if it is quantised, adapted, sharded or offloaded."""
    if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and linear.weight.device == like.device:
        return linear.weight
    return linear(torch.eye(width, dtype=like.dtype, device=like.device)).T


class _NoBackward(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, yet never yields a gradient that silently lacks attention's share."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("sieveops is inference-only: train a model on which enable() has not been called")
