"""`sparse_attention_backward`: the gradients behind `train.sparse_attention`."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_float32, as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op
from sieveops._ops.picked import check_picked, describe_picked, normalize_picked, sample_picked
from sieveops._ops.sample import Sample, floats


@record("sparse_attention_backward")
class SparseAttentionBackwardCall(Record):
    is_internal = True

    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    output: Tensor
    lse: Tensor
    grad_output: Tensor
    counts: Tensor | None = None
    sink: Tensor | None = None
    grad_lse: Tensor | None = None
    deterministic: bool = False
    out: Tensor = result()
    out_kv: Tensor = result()
    out_delta: Tensor = result()


def sparse_attention_backward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    *,
    counts: Tensor | None = None,
    sink: Tensor | None = None,
    grad_lse: Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of q in its dtype, that of kv in fp32, and `delta = grad_output . output` as fp32 `[T, H]`.

    `output` and `lse` are the forward's results. The sink's gradient follows from `delta`.
    """
    call = SparseAttentionBackwardCall(
        q=q,
        kv=kv,
        indices=indices,
        scale=scale,
        output=output,
        lse=lse,
        grad_output=grad_output,
        counts=counts,
        sink=sink,
        grad_lse=grad_lse,
        deterministic=deterministic,
    )
    SPARSE_ATTENTION_BACKWARD(call, backend)
    return call.out, call.out_kv, call.out_delta


class _SparseAttentionBackward(Op[SparseAttentionBackwardCall]):
    def check(self, call: SparseAttentionBackwardCall) -> Tensor:
        (rows, heads, dim), device = check_picked(call.q, "kv", call.kv, call.indices), call.q.device
        call.scale = check.finite("scale", call.scale)
        value_dim = check.integer("output's width", check.tensor("output", call.output, "THV", check.FLOATS)[2], 1, dim)
        check.shaped("output", call.output, (rows, heads, value_dim), (call.q.dtype,), device)
        check.shaped("grad_output", call.grad_output, (rows, heads, value_dim), (call.q.dtype,), device)
        check.shaped("lse", call.lse, (rows, heads), check.FLOATS, device)
        if call.counts is not None:
            check.shaped("counts", call.counts, (rows,), check.INDICES, device)
        if call.sink is not None:
            check.shaped("sink", call.sink, (heads,), check.FLOATS, device)
        if call.grad_lse is not None:
            check.shaped("grad_lse", call.grad_lse, (rows, heads), check.FLOATS, device)
        return call.q

    def describe(self, call: SparseAttentionBackwardCall, hardware: Hardware) -> Combination:
        described = describe_picked(self.name, hardware, call.q, call.indices, call.q.dtype)
        return described._replace(value_dim=call.output.shape[2])

    def allocate(self, call: SparseAttentionBackwardCall) -> None:
        if call.out is None:
            call.out = call.q.new_empty(call.q.shape)
            call.out_kv = call.q.new_empty(call.kv.shape, dtype=torch.float32)
            call.out_delta = call.q.new_empty(call.q.shape[:2], dtype=torch.float32)

    def is_empty(self, call: SparseAttentionBackwardCall) -> bool:
        return call.q.shape[0] == 0 and call.kv.shape[0] == 0

    def normalize(self, call: SparseAttentionBackwardCall) -> None:
        call.q, call.kv, call.indices = normalize_picked(call.q, call.kv, call.indices)
        call.output, call.grad_output = unit_stride(call.output), unit_stride(call.grad_output)
        call.lse = as_float32(call.lse)
        call.counts = None if call.counts is None else as_int32(call.counts)
        call.sink = None if call.sink is None else as_float32(call.sink)
        call.grad_lse = None if call.grad_lse is None else as_float32(call.grad_lse)

    def sample(self, sample: Sample) -> dict[str, Any]:
        output = floats(sample.rows, sample.heads, min(sample.dim, 512), dtype=torch.bfloat16)
        results = {"output": output, "lse": floats(sample.rows, sample.heads), "grad_output": output}
        return {**sample_picked(sample, "kv"), "scale": sample.dim**-0.5, **results}


SPARSE_ATTENTION_BACKWARD = _SparseAttentionBackward(SparseAttentionBackwardCall, sparse_attention_backward)
