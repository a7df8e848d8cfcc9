"""The `torch` backend: every op and format in vectorised PyTorch, on any device."""

from collections.abc import Callable
from typing import Any

import torch

from sieveops.backends.torch import _attention, _indices, _logits, _storage, _topk
from sieveops.dispatch import Backend, Combination, Support
from sieveops.dispatch._interface import FEATURES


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

    store = _without_autocast(_storage.store)
    gather = _without_autocast(_storage.gather)
    quantize_query = _without_autocast(_storage.quantize_query)
    indexer_logits = _without_autocast(_logits.indexer_logits)
    topk = _without_autocast(_topk.topk)
    merge_topk = _without_autocast(_topk.merge_topk)
    sparse_attention = _without_autocast(_attention.sparse_attention)
    merge_partials = _without_autocast(_attention.merge_partials)
    to_slots = _without_autocast(_indices.to_slots)
    window_indices = _without_autocast(_indices.window_indices)
    localize = _without_autocast(_indices.localize)


BACKENDS: list[Backend] = [TorchBackend()]
