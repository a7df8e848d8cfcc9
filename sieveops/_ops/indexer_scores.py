"""`indexer_scores`: the indexer's formula at the picks only. Users reach it through `train`."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_float32
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op
from sieveops._ops.picked import check_picked, describe_picked, normalize_picked, sample_picked
from sieveops._ops.sample import Sample, floats


@record("indexer_scores")
class IndexerScoresCall(Record):
    q: Tensor
    weights: Tensor
    keys: Tensor
    indices: Tensor
    out: Tensor = result()


def indexer_scores(q: Tensor, weights: Tensor, keys: Tensor, indices: Tensor, *, backend: str | None = None) -> Tensor:
    """`sum_h weights_h * relu(q_h . key)` at the picks, as fp32 `[T, K]`."""
    call = IndexerScoresCall(q=q, weights=weights, keys=keys, indices=indices)
    INDEXER_SCORES(call, backend)
    return call.out


class _IndexerScores(Op[IndexerScoresCall]):
    serves_indexer = True

    def check(self, call: IndexerScoresCall) -> Tensor:
        rows, heads, _ = check_picked(call.q, "keys", call.keys, call.indices)
        check.shaped("weights", call.weights, (rows, heads), check.FLOATS, call.q.device)
        return call.q

    def describe(self, call: IndexerScoresCall, hardware: Hardware) -> Combination:
        return describe_picked(self.name, hardware, call.q, call.indices, torch.float32)

    def allocate(self, call: IndexerScoresCall) -> None:
        if call.out is None:
            call.out = call.q.new_empty(call.indices.shape, dtype=torch.float32)

    def normalize(self, call: IndexerScoresCall) -> None:
        call.q, call.keys, call.indices = normalize_picked(call.q, call.keys, call.indices)
        call.weights = as_float32(call.weights)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {**sample_picked(sample, "keys"), "weights": floats(sample.rows, sample.heads)}


INDEXER_SCORES = _IndexerScores(IndexerScoresCall, indexer_scores)
