"""`pool`: compresses groups of tokens into one entry each."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import Sample, floats, ints


@record("pool")
class PoolCall(Record):
    values: Tensor
    gates: Tensor | None
    indices: Tensor
    bias: Tensor | None = None
    out: Tensor = result()


def pool(
    values: Tensor,
    gates: Tensor | None,
    indices: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Weighted means of groups of rows, channel by channel, as `[N, D]` in the values' dtype.

    Row n is `sum_i softmax_i(gates[indices[n, i]] + bias[i]) * values[indices[n, i]]`, worked out in fp32.

    Args:
        values, gates: `[S, D]`, each in any float type. With no gates and no bias the result is the plain mean.
        indices: `[N, w]`. One outside `[0, S)` is left out, as is a gate of -inf. With none left the result is 0.
        bias: `[w, D]`.
    """
    call = PoolCall(values=values, gates=gates, indices=indices, bias=bias, out=out)  # type: ignore[arg-type]
    POOL(call, backend)
    return call.out


class _Pool(Op[PoolCall]):
    def check(self, call: PoolCall) -> Tensor:
        tokens, dim = check.tensor("values", call.values, "SD", check.FLOATS)
        device = call.values.device
        if call.gates is not None:
            check.shaped("gates", call.gates, (tokens, dim), check.FLOATS, device)
        groups, width = check.tensor("indices", call.indices, "Nw", check.INDICES, device)
        if call.bias is not None:
            check.shaped("bias", call.bias, (width, dim), check.FLOATS, device)
        if call.out is not None:
            check.output(call.out, (groups, dim), call.values.dtype, device)
        return call.values

    def describe(self, call: PoolCall, hardware: Hardware) -> Combination:
        (groups, width), dtype = call.indices.shape, call.values.dtype
        return Combination(
            self.name, hardware, dtype, dtype, dim=call.values.shape[1], k=width, rows=size_class(groups)
        )

    def allocate(self, call: PoolCall) -> None:
        if call.out is None:
            call.out = call.values.new_empty((call.indices.shape[0], call.values.shape[1]))

    def normalize(self, call: PoolCall) -> None:
        call.values, call.indices = unit_stride(call.values), as_int32(call.indices)
        if call.gates is not None:
            call.gates = unit_stride(call.gates)
        if call.bias is not None:
            call.bias = unit_stride(call.bias)

    def sample(self, sample: Sample) -> dict[str, Any]:
        tokens = floats(4 * sample.rows, sample.dim, dtype=torch.bfloat16)
        return {"values": tokens, "gates": tokens, "indices": ints(sample.rows, 4)}


POOL = _Pool(PoolCall, pool)
