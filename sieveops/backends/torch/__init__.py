"""The `torch` backend: every op and format in vectorised PyTorch, on any device."""

from collections.abc import Callable
from typing import Any

import torch

from sieveops._dispatch.interface import FEATURES
from sieveops.backends.torch import attention, indices, logits, storage
from sieveops.backends.torch import topk as picking
from sieveops.dispatch import Backend, Combination, Support


def _without_autocast(op: Callable[[Any], None]) -> Callable[[Any, Any], None]:
    def method(self: Backend, call: Any) -> None:
        with torch._C._DisableAutocast():
            op(call)

    return method


class TorchBackend(Backend):
    name = "torch"
    features = FEATURES
    verification = "conformance suite run on a CPU"

    def supports_combination(self, combination: Combination) -> Support:
        return Support.yes(priority=0)

    store = _without_autocast(storage.store)
    gather = _without_autocast(storage.gather)
    quantize_query = _without_autocast(storage.quantize_query)
    indexer_logits = _without_autocast(logits.indexer_logits)
    topk = _without_autocast(picking.topk)
    merge_topk = _without_autocast(picking.merge_topk)
    sparse_attention = _without_autocast(attention.sparse_attention)
    merge_partials = _without_autocast(attention.merge_partials)
    to_slots = _without_autocast(indices.to_slots)
    window_indices = _without_autocast(indices.window_indices)
    localize = _without_autocast(indices.localize)


BACKENDS: list[Backend] = [TorchBackend()]
