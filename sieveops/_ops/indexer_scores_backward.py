"""`indexer_scores_backward`: the gradients behind `train.indexer_scores`."""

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


@record("indexer_scores_backward")
class IndexerScoresBackwardCall(Record):
    is_internal = True

    q: Tensor
    weights: Tensor
    keys: Tensor
    indices: Tensor
    grad_scores: Tensor
    deterministic: bool = False
    out: Tensor = result()
    out_weights: Tensor = result()
    out_keys: Tensor = result()


def indexer_scores_backward(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    indices: Tensor,
    grad_scores: Tensor,
    *,
    deterministic: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of q in its dtype, and those of the weights and the keys in fp32."""
    call = IndexerScoresBackwardCall(
        q=q, weights=weights, keys=keys, indices=indices, grad_scores=grad_scores, deterministic=deterministic
    )
    INDEXER_SCORES_BACKWARD(call, backend)
    return call.out, call.out_weights, call.out_keys


class _IndexerScoresBackward(Op[IndexerScoresBackwardCall]):
    serves_indexer = True

    def check(self, call: IndexerScoresBackwardCall) -> Tensor:
        rows, heads, _ = check_picked(call.q, "keys", call.keys, call.indices)
        check.shaped("weights", call.weights, (rows, heads), check.FLOATS, call.q.device)
        check.shaped("grad_scores", call.grad_scores, call.indices.shape, check.FLOATS, call.q.device)
        return call.q

    def describe(self, call: IndexerScoresBackwardCall, hardware: Hardware) -> Combination:
        return describe_picked(self.name, hardware, call.q, call.indices, call.q.dtype)

    def allocate(self, call: IndexerScoresBackwardCall) -> None:
        if call.out is None:
            call.out = call.q.new_empty(call.q.shape)
            call.out_weights = call.q.new_empty(call.weights.shape, dtype=torch.float32)
            call.out_keys = call.q.new_empty(call.keys.shape, dtype=torch.float32)

    def is_empty(self, call: IndexerScoresBackwardCall) -> bool:
        return call.q.shape[0] == 0 and call.keys.shape[0] == 0

    def normalize(self, call: IndexerScoresBackwardCall) -> None:
        call.q, call.keys, call.indices = normalize_picked(call.q, call.keys, call.indices)
        call.weights, call.grad_scores = as_float32(call.weights), as_float32(call.grad_scores)

    def sample(self, sample: Sample) -> dict[str, Any]:
        weights, grad_scores = floats(sample.rows, sample.heads), floats(sample.rows, sample.k)
        return {**sample_picked(sample, "keys"), "weights": weights, "grad_scores": grad_scores}


INDEXER_SCORES_BACKWARD = _IndexerScoresBackward(IndexerScoresBackwardCall, indexer_scores_backward)
