"""`quantize_query`: makes the indexer's 8-bit queries."""

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.formats import E4M3
from sieveops._data.tensors import unit_stride
from sieveops._ops.op import Op, size_class
from sieveops.dispatch import Combination, Hardware, QuantizeQueryCall


def quantize_query(
    q: Tensor, weights: Tensor, *, scale: float = 1.0, dtype: torch.dtype = E4M3, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Quantises `q [T, H, D]` to fp8 or int8 by the cache writers' rule, with one scale per row and head.

    Returns the quantised q, and fp32 `weights [T, H]` with that scale and `scale` folded in.
    """
    call = QuantizeQueryCall(q, weights, scale, dtype)
    QUANTIZE_QUERY(call, backend)
    return call.out, call.out_weights


class _QuantizeQuery(Op[QuantizeQueryCall]):
    name = "quantize_query"
    call_type = QuantizeQueryCall

    def check(self, call: QuantizeQueryCall) -> Tensor:
        rows, heads, dim = check.tensor("q", call.q, "THD", check.FLOATS)
        if dim == 0:
            raise ValueError(f"q must be at least 1 wide, got shape {list(call.q.shape)}")
        check.shaped("weights", call.weights, (rows, heads), check.FLOATS, call.q.device)
        call.scale = check.finite("scale", call.scale)
        check.dtype("dtype", call.dtype, (E4M3, torch.int8))
        return call.q

    def describe(self, call: QuantizeQueryCall, hardware: Hardware) -> Combination:
        rows, heads, dim = call.q.shape
        return Combination(self.name, hardware, call.q.dtype, call.dtype, heads=heads, dim=dim, rows=size_class(rows))

    def allocate(self, call: QuantizeQueryCall) -> None:
        if call.out is None:
            call.out = call.q.new_empty(call.q.shape, dtype=call.dtype)
            call.out_weights = call.q.new_empty(call.weights.shape, dtype=torch.float32)

    def normalize(self, call: QuantizeQueryCall) -> None:
        call.q, call.weights = unit_stride(call.q), unit_stride(call.weights)


QUANTIZE_QUERY = _QuantizeQuery()
