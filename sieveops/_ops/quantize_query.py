"""`quantize_query`: makes the indexer's 8-bit queries."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.elements import E4M3, MX_GROUP
from sieveops._data.tensors import unit_stride
from sieveops._data.transforms import Rotary, check_hadamard, check_rotary, with_unit_strides
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import Sample, floats


@record("quantize_query")
class QuantizeQueryCall(Record):
    q: Tensor
    weights: Tensor
    scale: float
    dtype: torch.dtype
    out: Tensor = result()
    out_weights: Tensor = result()  # (weights * scale) * the row and head's scale, in fp32 and in that order
    rotary: Rotary | None = None
    hadamard: bool = False
    fp4: bool = False


def quantize_query(
    q: Tensor,
    weights: Tensor,
    *,
    scale: float = 1.0,
    dtype: torch.dtype = E4M3,
    rotary: Rotary | None = None,
    hadamard: bool = False,
    fp4: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises `q [T, H, D]` to fp8 or int8 by the cache writers' rule, with one scale per row and head.

    Returns the quantised q, and fp32 `weights [T, H]` with that scale and `scale` folded in.

    Args:
        rotary: with `hadamard`, first does to q what `transform` does, with no rounding before it is quantised.
        fp4: then rounds q to MXFP4, as `fp4_index` does its keys. D must be a multiple of 32.
    """
    call = QuantizeQueryCall(q=q, weights=weights, scale=scale, dtype=dtype, rotary=rotary, hadamard=hadamard, fp4=fp4)
    QUANTIZE_QUERY(call, backend)
    return call.out, call.out_weights


class _QuantizeQuery(Op[QuantizeQueryCall]):
    serves_indexer = True

    def check(self, call: QuantizeQueryCall) -> Tensor:
        rows, heads, dim = check.tensor("q", call.q, "THD", check.FLOATS)
        if dim == 0:
            raise ValueError(f"q must be at least 1 wide, got shape {list(call.q.shape)}")
        check.shaped("weights", call.weights, (rows, heads), check.FLOATS, call.q.device)
        call.scale = check.finite("scale", call.scale)
        check.dtype("dtype", call.dtype, (E4M3, torch.int8))
        if call.rotary is not None:
            call.rotary = check_rotary(call.rotary, rows, dim, call.q.device)
        call.hadamard = check_hadamard(call.hadamard, dim)
        call.fp4 = check.flag("fp4", call.fp4)
        if call.fp4 and dim % MX_GROUP:
            raise ValueError(f"fp4 needs q's width to be a multiple of {MX_GROUP}, got {dim}")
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
        call.rotary = with_unit_strides(call.rotary)

    def sample(self, sample: Sample) -> dict[str, Any]:
        q = floats(sample.rows, sample.heads, sample.dim, dtype=sample.activation_dtype)
        dtype = sample.index_query_dtype if sample.index_query_dtype.itemsize == 1 else sample.preferred.query_dtype
        return {"q": q, "weights": floats(sample.rows, sample.heads), "dtype": dtype}


QUANTIZE_QUERY = _QuantizeQuery(QuantizeQueryCall, quantize_query)
