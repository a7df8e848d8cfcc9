"""`expand_blocks`: the positions inside chosen blocks."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import Sample, ints


@record("expand_blocks")
class ExpandBlocksCall(Record):
    blocks: Tensor
    block_size: int
    lengths: Tensor
    tail: bool = False
    out: Tensor = result()


def expand_blocks(
    blocks: Tensor,
    block_size: int,
    lengths: Tensor,
    *,
    tail: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The positions of `blocks [T, K]` that lie under `lengths [T]`, as int32: in order and with no gaps, then -1.

    Block b holds `block_size` positions from `b * block_size`. Negative blocks are skipped. The result is
    `K * block_size` wide.

    Args:
        tail: append the row's unfinished block, unless it was listed. That takes `block_size - 1` more columns.
    """
    call = ExpandBlocksCall(blocks=blocks, block_size=block_size, lengths=lengths, tail=tail, out=out)  # type: ignore[arg-type]
    EXPAND_BLOCKS(call, backend)
    return call.out


def _result_shape(call: ExpandBlocksCall) -> tuple[int, int]:
    rows, count = call.blocks.shape
    return rows, count * call.block_size + (call.block_size - 1 if call.tail else 0)


class _ExpandBlocks(Op[ExpandBlocksCall]):
    def check(self, call: ExpandBlocksCall) -> Tensor:
        rows, _ = check.tensor("blocks", call.blocks, "TK", check.INDICES)
        call.block_size = check.integer("block_size", call.block_size, 1)
        check.shaped("lengths", call.lengths, (rows,), check.INDICES, call.blocks.device)
        check.integer("block_size times the number of blocks", _result_shape(call)[1], 0)
        if call.out is not None:
            check.output(call.out, _result_shape(call), torch.int32, call.blocks.device)
        return call.blocks

    def describe(self, call: ExpandBlocksCall, hardware: Hardware) -> Combination:
        rows, count = call.blocks.shape
        return Combination(self.name, hardware, torch.int32, torch.int32, k=count, rows=size_class(rows))

    def allocate(self, call: ExpandBlocksCall) -> None:
        if call.out is None:
            call.out = call.blocks.new_empty(_result_shape(call), dtype=torch.int32)

    def normalize(self, call: ExpandBlocksCall) -> None:
        call.blocks, call.lengths = as_int32(call.blocks), as_int32(call.lengths)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"blocks": ints(sample.rows, sample.k), "block_size": 4, "lengths": ints(sample.rows)}


EXPAND_BLOCKS = _ExpandBlocks(ExpandBlocksCall, expand_blocks)
