"""`merge_topk`: joins shards' candidates into the global best k."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_float32, as_int32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import RANKS, Sample, floats, ints


@record("merge_topk")
class MergeTopkCall(Record):
    positions: Tensor
    scores: Tensor
    k: int
    out: Tensor = result()
    out_scores: Tensor = result()


def merge_topk(
    positions: Tensor, scores: Tensor, k: int, *, out: Tensor | None = None, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """The best k of all candidates by `topk`'s rules: int32 positions `[T, k]` and their fp32 scores.

    Args:
        positions: `[N, T, k']`, distinct within a row and in any order; a negative one stands for none.
        scores: `[N, T, k']`.
    """
    call = MergeTopkCall(positions=positions, scores=scores, k=k, out=out)  # type: ignore[arg-type]
    MERGE_TOPK(call, backend)
    return call.out, call.out_scores


class _MergeTopk(Op[MergeTopkCall]):
    def check(self, call: MergeTopkCall) -> Tensor:
        shape = check.tensor("positions", call.positions, "NTk", check.INDICES)
        device = call.positions.device
        check.shaped("scores", call.scores, shape, check.FLOATS, device)
        call.k = check.integer("k", call.k, 0)
        if call.out is not None:
            check.output(call.out, (shape[1], call.k), torch.int32, device)
        return call.positions

    def describe(self, call: MergeTopkCall, hardware: Hardware) -> Combination:
        parts, rows, width = call.positions.shape
        return Combination(
            self.name, hardware, torch.float32, torch.int32, dim=width, k=call.k, parts=parts, rows=size_class(rows)
        )

    def allocate(self, call: MergeTopkCall) -> None:
        shape = (call.positions.shape[1], call.k)
        if call.out is None:
            call.out = call.positions.new_empty(shape, dtype=torch.int32)
        if call.out_scores is None:
            call.out_scores = call.positions.new_empty(shape, dtype=torch.float32)

    def normalize(self, call: MergeTopkCall) -> None:
        call.positions, call.scores = as_int32(call.positions), as_float32(call.scores)

    def sample(self, sample: Sample) -> dict[str, Any]:
        shape = (RANKS, sample.rows, sample.k)
        return {"positions": ints(*shape), "scores": floats(*shape), "k": sample.k}


MERGE_TOPK = _MergeTopk(MergeTopkCall, merge_topk)
