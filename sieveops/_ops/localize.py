"""`localize`: keeps the positions that one context-parallel rank owns. Users reach it as `dcp.Shard.localize`."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import RANKS, Sample, ints


@record("localize")
class LocalizeCall(Record):
    positions: Tensor
    rank: int
    world_size: int
    interleave: int
    out: Tensor = result()  # the owned positions as local ones, in their order, then -1
    out_counts: Tensor = result()


def localize(
    positions: Tensor, rank: int, world_size: int, interleave: int, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """The global `positions [T, K]` that a rank owns as its local ones, in order, then -1; and their counts `[T]`.

    Position p lives on rank `(p // interleave) % world_size`. A negative position lives nowhere.
    """
    call = LocalizeCall(positions=positions, rank=rank, world_size=world_size, interleave=interleave)
    LOCALIZE(call, backend)
    return call.out, call.out_counts


class _Localize(Op[LocalizeCall]):
    def check(self, call: LocalizeCall) -> Tensor:
        check.tensor("positions", call.positions, "TK", check.INDICES)
        call.world_size = check.integer("world_size", call.world_size, 1)
        call.rank = check.integer("rank", call.rank, 0, call.world_size - 1)
        call.interleave = check.integer("interleave", call.interleave, 1)
        return call.positions

    def describe(self, call: LocalizeCall, hardware: Hardware) -> Combination:
        rows, width = call.positions.shape
        return Combination(self.name, hardware, torch.int32, torch.int32, k=width, rows=size_class(rows))

    def allocate(self, call: LocalizeCall) -> None:
        if call.out is None:
            call.out = call.positions.new_empty(call.positions.shape, dtype=torch.int32)
            call.out_counts = call.positions.new_empty(call.positions.shape[:1], dtype=torch.int32)

    def is_empty(self, call: LocalizeCall) -> bool:
        return call.positions.shape[0] == 0

    def normalize(self, call: LocalizeCall) -> None:
        call.positions = as_int32(call.positions)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {"positions": ints(sample.rows, sample.k), "rank": 0, "world_size": RANKS, "interleave": 1}


LOCALIZE = _Localize(LocalizeCall, localize)
