"""The `torch` backend: every op and format in vectorised PyTorch, on any device."""

from collections.abc import Callable
from typing import Any

from sieveops._torch_internals import autocast_off
from sieveops.backends.priorities import Priority
from sieveops.backends.table import Serves, TableBackend
from sieveops.backends.torch import attention, indices, logits, picks, pools, steps, storage, topk, training, transforms
from sieveops.dispatch import Backend, Combination, Support


def in_pytorch(run: Callable[[Any], None], *features: str) -> Serves:
    """A table's row for a function made of PyTorch ops, which autocast must not reach."""

    def without_autocast(call: Any) -> None:
        with autocast_off():
            run(call)

    return Serves(without_autocast, *features)


TORCH_OPS = {
    "store": in_pytorch(storage.store, "rope", "norm", "rotary", "hadamard"),
    "gather": in_pytorch(storage.gather),
    "quantize_query": in_pytorch(storage.quantize_query, "rotary", "hadamard", "fp4"),
    "transform": in_pytorch(transforms.transform, "norm", "rotary", "hadamard"),
    "indexer_logits": in_pytorch(logits.indexer_logits, "out_dtype"),
    "topk": in_pytorch(topk.topk, "lengths", "column_starts", "return_scores"),
    "merge_topk": in_pytorch(topk.merge_topk),
    "sparse_attention": in_pytorch(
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
    "merge_partials": in_pytorch(attention.merge_partials, "sink"),
    "attention_target": Serves(training.attention_target),
    "indexer_scores": Serves(training.indexer_scores),
    "indexer_scores_backward": Serves(training.indexer_scores_backward, "deterministic"),
    "sparse_attention_backward": Serves(
        training.sparse_attention_backward, "counts", "sink", "grad_lse", "deterministic"
    ),
    "to_slots": in_pytorch(indices.to_slots),
    "window_indices": in_pytorch(indices.window_indices),
    "expand_blocks": in_pytorch(pools.expand_blocks, "tail"),
    "pool": in_pytorch(pools.pool, "bias"),
    "localize": in_pytorch(indices.localize),
    "force_ends": in_pytorch(picks.force_ends),
    "block_logits": in_pytorch(logits.block_logits),
    "mark_logits": in_pytorch(picks.mark_logits),
    "resolve_picks": in_pytorch(picks.resolve_picks),
    "shard_lengths": in_pytorch(steps.shard_lengths),
    "shard_candidates": in_pytorch(steps.shard_candidates),
    "shift_logits": in_pytorch(steps.shift_logits),
}


class TorchBackend(TableBackend):
    name = "torch"
    elements = Backend.elements | {"e2m1"}
    invariant_logits = True
    verification = "conformance suite run on a CPU"

    def supports_combination(self, combination: Combination) -> Support:
        return Support.yes(Priority.TORCH)


BACKENDS: list[Backend] = [TorchBackend(TORCH_OPS)]
