"""The Ascend backends: torch_npu's ops with their defects neutralised, and PyTorch ops where the vendor has none."""

import logging
from functools import cache

import torch
from torch import Tensor

from sieveops.backends.ascend import attention, indexer, merge, support, vendor
from sieveops.backends.ascend.chips import CHIPS, Chip
from sieveops.backends.ascend.routes import HERE
from sieveops.backends.torch import TorchBackend, storage
from sieveops.dispatch import (
    Backend,
    Combination,
    IndexerLogitsCall,
    IndexerTopkCall,
    MergePartialsCall,
    SparseAttentionCall,
    StoreCall,
    Support,
)


class AscendBackend(TorchBackend):
    family = "ascend"
    features = TorchBackend.features - {"batch_invariant"}
    verification = (
        "checked against torch_npu's real schemas and wrappers with modelled kernels; "
        "never run on Ascend hardware; no speed figures"
    )

    def __init__(self, chip: Chip) -> None:
        self.name = f"ascend_{chip.name}"
        self._chip = chip

    def supports_combination(self, combination: Combination) -> Support:
        return support.answer(self._chip, combination)

    def sparse_attention(self, call: SparseAttentionCall) -> None:
        with torch._C._DisableAutocast():
            attention.sparse_attention(call, self._chip)

    def indexer_topk(self, call: IndexerTopkCall) -> None:
        with torch._C._DisableAutocast():
            indexer.indexer_topk(call, self._chip)

    def indexer_logits(self, call: IndexerLogitsCall) -> None:
        _warn_of_slow_logits()
        super().indexer_logits(call)

    def merge_partials(self, call: MergePartialsCall) -> None:
        if support.merge_objection(self._chip, HERE, call.outs.shape[0], call.outs.shape[3]):
            return super().merge_partials(call)
        with torch._C._DisableAutocast():
            merge.merge_partials(call)

    def store(self, call: StoreCall) -> None:
        if vendor.obstacle(vendor.SCATTER):
            return super().store(call)
        with torch._C._DisableAutocast():
            storage.store(call, _scatter_rows)


def _scatter_rows(memory: Tensor, rows: Tensor, updates: Tensor) -> None:
    if memory.dtype == torch.uint8:
        memory, updates = memory.view(torch.int8), updates.view(torch.int8)
    vendor.op(vendor.SCATTER)(memory, rows[:, None], updates)


@cache
def _warn_of_slow_logits() -> None:
    logging.getLogger("sieveops").warning(
        "indexer_logits runs as slow PyTorch ops on Ascend, where only indexer_topk has a kernel. "
        "If you called indexer_topk, explain() says why the vendor's kernel declined."
    )


BACKENDS: list[Backend] = [AscendBackend(chip) for chip in CHIPS]
