"""`block_logits`, a step of `indexer_topk` with `within`: scores only the listed blocks."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.candidates import check_blocks
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES, Record, record, result, setting
from sieveops._ops.indexer_logits import check_scoring, describe_scoring, normalize_scoring, sample_scoring
from sieveops._ops.op import Op
from sieveops._ops.sample import Sample, ints


@record("block_logits")
class BlockLogitsCall(Record):
    is_internal = True

    q: Tensor
    weights: Tensor
    cache: PagedCache
    batch: Batch
    blocks: Tensor
    block_size: int
    out: Tensor = result()
    scratch_bytes: int = setting(default=DEFAULT_SCRATCH_BYTES)


def block_logits(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    blocks: Tensor,
    block_size: int,
    *,
    backend: str | None = None,
) -> Tensor:
    """`indexer_logits` at the positions of `blocks [T, n]`, as fp32 `[T, n * block_size]`.

    Blocks may come in any order. A cell is -inf where its block is negative or its row does not see it.
    """
    call = BlockLogitsCall(q=q, weights=weights, cache=cache, batch=batch, blocks=blocks, block_size=block_size)
    BLOCK_LOGITS(call, backend)
    return call.out


class _BlockLogits(Op[BlockLogitsCall]):
    serves_indexer = True

    def check(self, call: BlockLogitsCall) -> Tensor:
        rows = check_scoring(call)
        call.block_size = check.integer("block_size", call.block_size, 1)
        check_blocks("blocks", call.blocks, call.block_size, rows, call.q.device)
        return call.q

    def describe(self, call: BlockLogitsCall, hardware: Hardware) -> Combination:
        return describe_scoring(self.name, call, hardware, torch.float32, 0)

    def allocate(self, call: BlockLogitsCall) -> None:
        if call.out is None:
            rows, count = call.blocks.shape
            call.out = call.q.new_empty((rows, count * call.block_size), dtype=torch.float32)

    def normalize(self, call: BlockLogitsCall) -> None:
        normalize_scoring(call)
        call.blocks = as_int32(call.blocks)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {**sample_scoring(sample), "blocks": ints(sample.rows, sample.k), "block_size": 8}


BLOCK_LOGITS = _BlockLogits(BlockLogitsCall, block_logits)
