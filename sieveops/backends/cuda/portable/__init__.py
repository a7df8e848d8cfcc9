"""Kernels that use no matrix or copy engine, and so compile for Hopper and Blackwell alike."""

from typing import TYPE_CHECKING

from sieveops.backends.cuda.portable import indices, merge, picks, pools, quantize_query, shift, storage, transform

if TYPE_CHECKING:  # that module imports `narrow` from here
    from sieveops.backends.cuda.backend import OpModule

PORTABLE_OPS: "dict[str, OpModule]" = {
    "store": storage.STORE,
    "gather": storage.GATHER,
    "quantize_query": quantize_query.QUANTIZE_QUERY,
    "transform": transform.TRANSFORM,
    "merge_partials": merge.MERGE_PARTIALS,
    "merge_topk": merge.MERGE_TOPK,
    "to_slots": indices.TO_SLOTS,
    "window_indices": indices.WINDOW_INDICES,
    "expand_blocks": pools.EXPAND_BLOCKS,
    "pool": pools.POOL,
    "force_ends": picks.FORCE_ENDS,
    "mark_logits": picks.MARK_LOGITS,
    "resolve_picks": picks.RESOLVE_PICKS,
    "localize": indices.LOCALIZE,
    "shard_lengths": indices.SHARD_LENGTHS,
    "shard_candidates": indices.SHARD_CANDIDATES,
    "shift_logits": shift.SHIFT_LOGITS,
}
