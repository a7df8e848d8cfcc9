"""The Ascend backends: torch_npu's ops with their defects neutralised, and PyTorch ops where the vendor has none."""

import logging
from functools import cache

import torch
from torch import Tensor

from sieveops._ops.block_logits import BlockLogitsCall
from sieveops.backends.ascend import attention, indexer, merge, support, vendor
from sieveops.backends.ascend.chips import CHIPS, Chip
from sieveops.backends.ascend.routes import HERE
from sieveops.backends.table import Serves, TableBackend
from sieveops.backends.torch import TORCH_OPS, TorchBackend, storage
from sieveops.dispatch import (
    Backend,
    Combination,
    IndexerLogitsCall,
    MergePartialsCall,
    StoreCall,
    Support,
)


class AscendBackend(TableBackend):
    family = "ascend"
    elements = TorchBackend.elements  # whose code reads and writes all that the vendor's ops cannot
    verification = (
        "checked against torch_npu's real schemas and wrappers with modelled kernels; "
        "never run on Ascend hardware; no speed figures"
    )

    def __init__(self, chip: Chip) -> None:
        self.name = f"ascend_{chip.name}"
        self._chip = chip
        own = {
            "store": Serves(_store, *TORCH_OPS["store"].features),
            "indexer_logits": Serves(_indexer_logits, *TORCH_OPS["indexer_logits"].features),
            "block_logits": Serves(_block_logits),
            "indexer_topk": Serves(
                lambda call: indexer.indexer_topk(call, chip), "return_scores", "keep_first", "keep_last", "keep_from"
            ),
            "sparse_attention": Serves(
                lambda call: attention.sparse_attention(call, chip),
                "q_rope",
                "counts",
                "sink",
                "no_indices",
                "extra_cache",
                "value_dim",
                "return_lse",
                "return_max",
            ),
            "merge_partials": Serves(lambda call: _merge_partials(call, chip), "sink"),
        }
        super().__init__(TORCH_OPS | own)

    def supports_combination(self, combination: Combination) -> Support:
        return support.answer(self._chip, combination)


def _indexer_logits(call: IndexerLogitsCall) -> None:
    _warn_of_slow_logits()
    TORCH_OPS["indexer_logits"].run(call)


def _block_logits(call: BlockLogitsCall) -> None:
    _warn_of_slow_logits()
    TORCH_OPS["block_logits"].run(call)


def _merge_partials(call: MergePartialsCall, chip: Chip) -> None:
    if support.merge_objection(chip, HERE, call.outs.shape[0], call.outs.shape[3]):
        TORCH_OPS["merge_partials"].run(call)
    else:
        merge.merge_partials(call)


def _store(call: StoreCall) -> None:
    if vendor.obstacle(vendor.SCATTER):
        storage.store(call)
    else:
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
