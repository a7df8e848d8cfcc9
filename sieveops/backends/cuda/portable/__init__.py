"""Kernels that use no matrix or copy engine, and so compile for Hopper and Blackwell alike."""

from sieveops.backends.cuda._backend import OpModule
from sieveops.backends.cuda.portable import _indices, _merge, _shift, _storage

PORTABLE_OPS: dict[str, OpModule] = {
    "store": _storage.STORE,
    "gather": _storage.GATHER,
    "quantize_query": _storage.QUANTIZE_QUERY,
    "merge_partials": _merge.MERGE_PARTIALS,
    "merge_topk": _merge.MERGE_TOPK,
    "to_slots": _indices.TO_SLOTS,
    "window_indices": _indices.WINDOW_INDICES,
    "localize": _indices.LOCALIZE,
    "shard_lengths": _indices.SHARD_LENGTHS,
    "shard_candidates": _indices.SHARD_CANDIDATES,
    "shift_logits": _shift.SHIFT_LOGITS,
}
