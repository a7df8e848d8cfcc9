"""The indexer's logits and top-k. SGLang still projects, rotates and quantises the queries, and stores the keys.

Picks are slots, or positions where SGLang has turned its fused top-k off.
"""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from torch import Tensor

import sieveops as so
from sieveops.integrations.sglang._step import batch_of, index_cache, latent_cache


def pick(
    indexer: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Any = None,
) -> Tensor:
    """For every kind of step. Under a prefill graph SGLang gives the `topk_result` to fill, already full of -1."""
    batch, cache = batch_of(metadata.attn_metadata), index_cache(get_token_to_kv_pool(), layer_id)
    live = batch.lengths.shape[0]
    if topk_result is None:
        topk_result = q_fp8.new_empty((q_fp8.shape[0], indexer.index_topk), dtype=torch.int32)
        if live < q_fp8.shape[0]:
            topk_result[live:] = -1
    picks = so.indexer_topk(
        q_fp8[:live], weights[:live, :, 0], cache, batch, indexer.index_topk, out=topk_result[:live]
    )
    if not metadata.force_unfused_topk:
        so.to_slots(picks, batch, cache, out=picks)
    return topk_result


def pick_all(metadata: Any, logits: Tensor, topk: int) -> Tensor:
    """SGLang asks for this, with logits of zero, when no row sees more than `topk` positions."""
    batch = batch_of(metadata.attn_metadata)
    picks = so.window_indices(batch.lengths, topk)
    if not metadata.force_unfused_topk:
        pool = get_token_to_kv_pool()
        so.to_slots(picks, batch, latent_cache(pool, pool.start_layer), out=picks)
    return picks


def no_schedule(*args: Any) -> None:
    """Takes the place of DeepGEMM's, which the ops do not need."""
