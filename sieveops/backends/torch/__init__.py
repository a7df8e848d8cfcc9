"""The `torch` backend: every op and format in vectorised PyTorch, on any device."""

from sieveops.backends.priorities import Priority
from sieveops.backends.table import Serves, TableBackend
from sieveops.backends.torch import attention, indices, logits, picks, pools, steps, storage, topk, training, transforms
from sieveops.dispatch import Backend, Combination, Support

TORCH_OPS = {
    "store": Serves(storage.store, "rope", "norm", "rotary", "hadamard"),
    "gather": Serves(storage.gather),
    "quantize_query": Serves(storage.quantize_query, "rotary", "hadamard", "fp4"),
    "transform": Serves(transforms.transform, "norm", "rotary", "hadamard"),
    "indexer_logits": Serves(logits.indexer_logits, "out_dtype"),
    "topk": Serves(topk.topk, "lengths", "column_starts", "return_scores"),
    "merge_topk": Serves(topk.merge_topk),
    "sparse_attention": Serves(
        attention.sparse_attention,
        "q_rope",
        "counts",
        "sink",
        "no_indices",
        "extra_cache",
        "value_dim",
        "batch_invariant",
        "return_lse",
        "return_max",
    ),
    "merge_partials": Serves(attention.merge_partials, "sink"),
    "attention_target": Serves(training.attention_target),
    "indexer_scores": Serves(training.indexer_scores),
    "indexer_scores_backward": Serves(training.indexer_scores_backward, "deterministic"),
    "sparse_attention_backward": Serves(
        training.sparse_attention_backward, "counts", "sink", "grad_lse", "deterministic"
    ),
    "to_slots": Serves(indices.to_slots),
    "window_indices": Serves(indices.window_indices),
    "expand_blocks": Serves(pools.expand_blocks, "tail"),
    "pool": Serves(pools.pool, "bias"),
    "localize": Serves(indices.localize),
    "force_ends": Serves(picks.force_ends),
    "block_logits": Serves(logits.block_logits),
    "mark_logits": Serves(picks.mark_logits),
    "resolve_picks": Serves(picks.resolve_picks),
    "shard_lengths": Serves(steps.shard_lengths),
    "shard_candidates": Serves(steps.shard_candidates),
    "shift_logits": Serves(steps.shift_logits),
}


class TorchBackend(TableBackend):
    name = "torch"
    elements = Backend.elements | {"e2m1"}
    invariant_logits = True
    verification = "conformance suite run on a CPU"

    def supports_combination(self, combination: Combination) -> Support:
        return Support.yes(Priority.TORCH)


BACKENDS: list[Backend] = [TorchBackend(TORCH_OPS)]
