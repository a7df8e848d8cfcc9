"""A sparse attention layer on sieveops' ops, for both of vLLM's model classes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

import sieveops as so
from sieveops import dcp
from sieveops.integrations.vllm._engine import LAYER_OP
from sieveops.integrations.vllm._step import Step, make_step

FLOAT_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Queries(NamedTuple):
    latent: Tensor
    rope: Tensor
    index_q: Tensor | None  # None in a layer that reuses an earlier layer's picks
    index_weights: Tensor | None


class Stored(NamedTuple):
    """One of a layer's two caches, and what the current step does with it."""

    cache: so.PagedCache
    slots: Tensor
    step: Step


class SparseLayer:
    """Mixed into vLLM's modules, which build and load the weights.

    They bring `fused_qkv_a_proj`, `q_a_layernorm`, `kv_a_layernorm`, `q_b_proj`, `o_proj`, `rotary_emb`, `indexer`,
    `indexer_rope_emb` and `skip_topk`. `mla` is the module that holds the cache, the picks and the absorbed weights.
    """

    config: VllmConfig
    mla: Any
    fused_qkv_a_proj: Any
    q_a_layernorm: Any
    kv_a_layernorm: Any
    q_b_proj: Any
    o_proj: Any
    rotary_emb: Any
    indexer: Any
    indexer_rope_emb: Any
    skip_topk: bool

    def project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        """The low-rank query beside the cache's row; and the index key beside the index heads' weights."""
        picks = self.indexer is not None and not self.skip_topk
        for_indexer = self.indexer.wk_weights_proj(hidden_states)[0] if picks else None
        return self.fused_qkv_a_proj(hidden_states)[0], for_indexer

    def run(self, positions: Tensor, projected: Tensor, for_indexer: Tensor | None) -> Tensor:
        keys, index_keys, queries, out = self._prepare(positions, projected, for_indexer)
        if torch.compiler.is_compiling():
            getattr(torch.ops.vllm, LAYER_OP)(self.mla.layer_name, positions, keys, index_keys, *queries, out)
        else:
            self.store_now(positions, keys, index_keys)
            self.attend_now(*queries, out)
        return self.o_proj(multiply_by_head(out, self.mla.W_UV).flatten(1))[0]

    def rehearse(self, step: Step) -> None:
        """Makes the calls of `run` on empty caches of its own, which compiles their kernels."""
        positions = step.ragged.lengths.new_zeros(step.num_tokens, dtype=torch.int64)
        hidden_states = self.mla.W_UV.new_zeros(step.num_tokens, self.config.model_config.hf_config.hidden_size)
        keys, index_keys, queries, out = self._prepare(positions, *self.project(hidden_states))
        latents, index = self.stand_ins(step, index_keys is not None)
        self._store(positions, keys, latents, index_keys, index)
        self._attend(queries, latents, index, out)

    def store_now(self, positions: Tensor, keys: Tensor, index_keys: Tensor | None) -> None:
        latents, index = self._current(len(keys), index_keys is not None)
        self._store(positions, keys, latents, index_keys, index)

    @eager_break_during_capture
    def attend_now(self, latent: Tensor, rope: Tensor, index: Any, index_weights: Any, out: Tensor) -> None:
        """A piecewise graph calls this again in each replay, as its launches depend on the batch's shape."""
        self._attend(Queries(latent, rope, index, index_weights), *self._current(len(out), index is not None), out)

    def empty_step(self, num_requests: int, num_tokens: int, max_query_len: int, max_seq_len: int) -> Step:
        """A step of this shape in which no row sees anything."""
        pages = -(-self.config.model_config.max_model_len // self.config.cache_config.block_size)
        zeros = self.mla.topk_indices_buffer.new_zeros
        tensors = zeros(num_requests), zeros(num_requests, pages), zeros(num_requests + 1)
        return make_step(
            self.config, *tensors, num_tokens=num_tokens, max_query_len=max_query_len, max_seq_len=max_seq_len
        )

    def stand_ins(self, step: Step, with_index: bool) -> tuple[Stored, Stored | None]:
        """Caches of one page, in which nothing is stored."""
        slots = step.ragged.lengths.new_full((step.num_tokens,), -1, dtype=torch.int64)

        def stand_in(format: str, dim: int) -> Stored:
            cache = so.PagedCache.zeros(format, 1, self.config.cache_config.block_size, dim=dim, device=slots.device)
            return Stored(cache, slots, step)

        index = stand_in(self.indexer.indexer_op.format, self.indexer.head_dim) if with_index else None
        return stand_in(self.mla.impl.format, self.mla.head_size), index

    def _current(self, num_rows: int, with_index: bool) -> tuple[Stored, Stored | None]:
        context = get_forward_context()
        if context.attn_metadata is None:
            # vLLM is measuring the memory that a step needs, before there is a cache. It must see our largest one.
            longest = self.config.model_config.max_model_len
            return self.stand_ins(self.empty_step(1, num_rows, num_rows, longest), with_index)

        def bound(name: str, format: str, pages: Tensor) -> Stored:
            return Stored(so.PagedCache.wrap(format, pages), context.slot_mapping[name], context.attn_metadata[name])

        index = None
        if with_index:
            index = bound(self.indexer.k_cache.prefix, self.indexer.indexer_op.format, self.indexer.k_cache.kv_cache)
        return bound(self.mla.layer_name, self.mla.impl.format, self.mla.kv_cache), index

    def _prepare(
        self, positions: Tensor, projected: Tensor, for_indexer: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Queries, Tensor]:
        """The rows of both caches before their norms, the finished queries, and room for attention's result."""
        mla = self.mla
        low_rank, keys = projected.split([mla.q_lora_rank, mla.head_size], dim=-1)
        low_rank = so.transform(low_rank, norm=norm_of(self.q_a_layernorm))
        q = self.q_b_proj(low_rank)[0].unflatten(-1, (mla.num_heads, -1))
        plain, rope = q.split([mla.qk_nope_head_dim, mla.qk_rope_head_dim], dim=-1)
        latent = multiply_by_head(plain, mla.W_UK_T)
        rope = so.transform(rope, rotary=rotary_of(self.rotary_emb, positions))
        out = latent.new_empty(latent.shape)
        if for_indexer is None:
            return keys, None, Queries(latent, rope, None, None), out

        indexer = self.indexer
        index_keys, weights = for_indexer.split([indexer.head_dim, indexer.n_head], dim=-1)
        index = indexer.wq_b(low_rank)[0].unflatten(-1, (indexer.n_head, -1))
        rotary = rotary_of(self.indexer_rope_emb, positions, offset=0)
        # The model's constant factors on the scores change no pick, and are left out.
        if indexer.indexer_op.format == "fp8_index":
            index, weights = so.quantize_query(index, weights, rotary=rotary)
        else:
            index, weights = so.transform(index, rotary=rotary), weights.float()
        return keys, index_keys, Queries(latent, rope, index, weights), out

    def _store(
        self, positions: Tensor, keys: Tensor, latents: Stored, index_keys: Tensor | None, index: Stored | None
    ) -> None:
        rotary = rotary_of(self.rotary_emb, positions)
        so.store(latents.cache, keys, latents.slots, norm=norm_of(self.kv_a_layernorm), rotary=rotary)
        if index is not None and index_keys is not None:
            k_norm = self.indexer.k_norm
            norm = so.Norm(k_norm.weight, k_norm.bias, eps=k_norm.eps, center=True)
            rotary = rotary_of(self.indexer_rope_emb, positions, offset=0)
            so.store(index.cache, index_keys, index.slots, norm=norm, rotary=rotary)

    def _attend(self, queries: Queries, latents: Stored, index: Stored | None, out: Tensor) -> None:
        picks, shard = self.mla.topk_indices_buffer[: len(out)], self._shard()
        if index is not None:
            self._pick(queries, index, picks, shard)
        arguments = (queries.latent, latents.cache, picks, self.mla.scale)
        batch = latents.step.batch_for(len(out))
        if shard is None:
            so.sparse_attention(*arguments, batch=batch, q_rope=queries.rope, out=out)
        else:
            by_heads: dict[str, Any] = {"q_layout": "heads", "out_layout": "heads"}
            group = get_dcp_group().device_group
            dcp.sparse_attention(*arguments, batch, shard, group=group, q_rope=queries.rope, out=out, **by_heads)

    def _pick(self, queries: Queries, index: Stored, picks: Tensor, shard: dcp.Shard | None) -> None:
        q, weights, k = queries.index_q, queries.index_weights, picks.shape[1]
        assert q is not None and weights is not None
        batch, share = index.step.batch_for(len(q)), index.step.share
        if shard is not None:
            dcp.indexer_topk(q, weights, index.cache, batch, k, shard, group=get_dcp_group().device_group, out=picks)
        elif share is None:
            so.indexer_topk(q, weights, index.cache, batch, k, out=picks)
        else:
            # Every tensor-parallel rank holds the whole indexer, so each can pick for some of the rows.
            q, weights = q[share.rows], weights[share.rows]
            own = picks.new_empty(share.rows.stop - share.rows.start, k)
            so.indexer_topk(q, weights, index.cache, share.batch, k, out=own[: len(q)])
            picks[: index.step.num_tokens] = get_tp_group().all_gather(own, dim=0)[: index.step.num_tokens]

    def _shard(self) -> dcp.Shard | None:
        impl = self.mla.impl
        if impl.dcp_world_size == 1:
            return None
        return dcp.Shard(impl.dcp_rank, impl.dcp_world_size, self.config.parallel_config.cp_kv_cache_interleave_size)


def norm_of(module: Any) -> so.Norm:
    return so.Norm(module.weight, eps=module.variance_epsilon)


def rotary_of(module: Any, positions: Tensor, offset: int | None = None) -> so.Rotary:
    return so.Rotary(module.cos_sin_cache, positions, offset=offset, interleaved=not module.is_neox_style)


def multiply_by_head(x: Tensor, weights: Tensor) -> Tensor:
    """`[T, H, I]` by `[H, I, O]`."""
    if torch.compiler.is_compiling():  # it cannot trace a strided `out`
        return torch.bmm(x.transpose(0, 1), weights).transpose(0, 1)
    out = x.new_empty(*x.shape[:2], weights.shape[2])
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
    return out


def _store_and_attend(
    layer_name: str,
    positions: Tensor,
    keys: Tensor,
    index_keys: Tensor | None,
    latent: Tensor,
    rope: Tensor,
    index: Tensor | None,
    index_weights: Tensor | None,
    out: Tensor,
) -> None:
    """One op, because the compiler does not see the caches and could not keep two in order."""
    layer = get_forward_context().no_compile_layers[layer_name].impl.layer
    layer.store_now(positions, keys, index_keys)
    layer.attend_now(latent, rope, index, index_weights, out)


direct_register_custom_op(LAYER_OP, _store_and_attend, mutates_args=["out"], fake_impl=lambda *arguments: None)
