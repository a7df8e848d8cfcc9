"""`shard_candidates`, a step of `dcp`: packs one rank's picks for the all-gather."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.sharding import checked_placement
from sieveops._data.tensors import as_float32, as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import RANKS, Sample, floats, ints


@record("shard_candidates")
class ShardCandidatesCall(Record):
    is_internal = True

    positions: Tensor  # contiguous
    scores: Tensor  # contiguous
    batch: Batch
    rank: int
    world_size: int
    interleave: int
    out: Tensor = result()  # contiguous


def shard_candidates(
    positions: Tensor,
    scores: Tensor,
    batch: Batch,
    rank: int,
    world_size: int,
    interleave: int,
    *,
    backend: str | None = None,
) -> Tensor:
    """Local `positions [T, k]` and their `scores` as int32 `[2, T, k]`: global positions, then the scores' bits.

    A row of the global `batch` with k positions or fewer keeps them all, whatever they score. The merge would drop NaN
    and -inf, so such a row's scores become 0.
    """
    call = ShardCandidatesCall(
        positions=positions, scores=scores, batch=batch, rank=rank, world_size=world_size, interleave=interleave
    )
    SHARD_CANDIDATES(call, backend)
    return call.out


class _ShardCandidates(Op[ShardCandidatesCall]):
    def check(self, call: ShardCandidatesCall) -> Tensor:
        shape = check.tensor("positions", call.positions, "Tk", check.INDICES)
        check.shaped("scores", call.scores, shape, check.FLOATS, call.positions.device)
        check_batch("batch", call.batch, shape[0], call.positions.device)
        call.rank, call.world_size, call.interleave = checked_placement(call)
        return call.positions

    def describe(self, call: ShardCandidatesCall, hardware: Hardware) -> Combination:
        rows, k = call.positions.shape
        return Combination(self.name, hardware, torch.int32, torch.int32, k=k, rows=size_class(rows))

    def allocate(self, call: ShardCandidatesCall) -> None:
        if call.out is None:
            call.out = call.positions.new_empty((2, *call.positions.shape), dtype=torch.int32)

    def normalize(self, call: ShardCandidatesCall) -> None:
        call.positions, call.scores = as_int32(call.positions).contiguous(), as_float32(call.scores).contiguous()
        call.batch = call.batch._normalized()

    def sample(self, sample: Sample) -> dict[str, Any]:
        picks = {"positions": ints(sample.rows, sample.k), "scores": floats(sample.rows, sample.k)}
        return {**picks, "batch": sample.batch, "rank": 0, "world_size": RANKS, "interleave": 1}


SHARD_CANDIDATES = _ShardCandidates(ShardCandidatesCall, shard_candidates)
