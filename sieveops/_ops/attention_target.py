"""`attention_target`: what the indexer is trained to predict. Users reach it through `train`."""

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


@record("attention_target")
class AttentionTargetCall(Record):
    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    lse: Tensor
    out: Tensor = result()


def attention_target(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, lse: Tensor, *, backend: str | None = None
) -> Tensor:
    """`sum_h exp(scale * q_h . k - lse_h)` at the picks, as fp32 `[T, K]`."""
    call = AttentionTargetCall(q=q, kv=kv, indices=indices, scale=scale, lse=lse)
    ATTENTION_TARGET(call, backend)
    return call.out


class _AttentionTarget(Op[AttentionTargetCall]):
    def check(self, call: AttentionTargetCall) -> Tensor:
        rows, heads, _ = check_picked(call.q, "kv", call.kv, call.indices)
        call.scale = check.finite("scale", call.scale)
        check.shaped("lse", call.lse, (rows, heads), check.FLOATS, call.q.device)
        return call.q

    def describe(self, call: AttentionTargetCall, hardware: Hardware) -> Combination:
        return describe_picked(self.name, hardware, call.q, call.indices, torch.float32)

    def allocate(self, call: AttentionTargetCall) -> None:
        if call.out is None:
            call.out = call.q.new_empty(call.indices.shape, dtype=torch.float32)

    def normalize(self, call: AttentionTargetCall) -> None:
        call.q, call.kv, call.indices = normalize_picked(call.q, call.kv, call.indices)
        call.lse = as_float32(call.lse)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return {**sample_picked(sample, "kv"), "scale": sample.dim**-0.5, "lse": floats(sample.rows, sample.heads)}


ATTENTION_TARGET = _AttentionTarget(AttentionTargetCall, attention_target)
