"""`shard_lengths`, a step of `dcp`: how much of each row lies on one rank."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.sharding import checked_placement
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import RANKS, Sample


@record("shard_lengths")
class ShardLengthsCall(Record):
    is_internal = True

    batch: Batch
    num_rows: int
    rank: int
    world_size: int
    interleave: int
    out: Tensor = result()

    @property
    def device(self) -> torch.device:
        return self.out.device


def shard_lengths(
    batch: Batch, num_rows: int, rank: int, world_size: int, interleave: int, *, backend: str | None = None
) -> Tensor:
    """How many of the positions below each row's length this rank owns, as int32 `[num_rows]`."""
    call = ShardLengthsCall(batch=batch, num_rows=num_rows, rank=rank, world_size=world_size, interleave=interleave)
    SHARD_LENGTHS(call, backend)
    return call.out


class _ShardLengths(Op[ShardLengthsCall]):
    def check(self, call: ShardLengthsCall) -> Tensor:
        call.num_rows = check.integer("num_rows", call.num_rows, 0)
        check_batch("batch", call.batch, call.num_rows, None)
        call.rank, call.world_size, call.interleave = checked_placement(call)
        return call.batch.lengths

    def describe(self, call: ShardLengthsCall, hardware: Hardware) -> Combination:
        return Combination(self.name, hardware, torch.int32, torch.int32, rows=size_class(call.num_rows))

    def allocate(self, call: ShardLengthsCall) -> None:
        if call.out is None:
            call.out = call.batch.lengths.new_empty(call.num_rows, dtype=torch.int32)

    def normalize(self, call: ShardLengthsCall) -> None:
        call.batch = call.batch._normalized()

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"batch": sample.batch, "num_rows": sample.rows, "rank": 0, "world_size": RANKS, "interleave": 1}


SHARD_LENGTHS = _ShardLengths(ShardLengthsCall, shard_lengths)
