"""`transform`: normalises and rotates rows that go into no cache."""

from typing import Any

from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import unit_stride
from sieveops._data.transforms import Norm, Rotary, check_hadamard, check_norm, check_rotary, with_unit_strides
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import CONTEXT, MODEL, Sample, floats, ints


@record("transform")
class TransformCall(Record):
    x: Tensor  # [T, D] or [T, H, D]
    out: Tensor = result()  # may be `x`
    norm: Norm | None = None
    rotary: Rotary | None = None
    hadamard: bool = False


def transform(
    x: Tensor,
    *,
    norm: Norm | None = None,
    rotary: Rotary | None = None,
    hadamard: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Applies a norm, a rotation and the Hadamard transform, in that order, along the last axis.

    The steps run in fp32, and the result is rounded once, to x's dtype.

    Args:
        x: `[T, D]` or `[T, H, D]`, in bf16, fp16 or fp32. The heads of a row share its position.
        hadamard: `y_i = D^-0.5 sum_j (-1)^popcount(i & j) x_j`, for a D that is a power of two.
        out: it may be `x`.
    """
    call = TransformCall(x=x, out=out, norm=norm, rotary=rotary, hadamard=hadamard)  # type: ignore[arg-type]
    TRANSFORM(call, backend)
    return call.out


class _Transform(Op[TransformCall]):
    def check(self, call: TransformCall) -> Tensor:
        shape = check.tensor("x", call.x, None, check.FLOATS)
        if len(shape) not in (2, 3) or shape[-1] == 0:
            raise ValueError(f"x must have shape [T, D] or [T, H, D], with D at least 1, got {list(shape)}")
        width, device = shape[-1], call.x.device
        if call.norm is not None:
            check_norm(call.norm, width, device)
        if call.rotary is not None:
            call.rotary = check_rotary(call.rotary, shape[0], width, device)
        call.hadamard = check_hadamard(call.hadamard, width)
        if call.out is not None:
            check.output(call.out, shape, call.x.dtype, device)
        return call.x

    def describe(self, call: TransformCall, hardware: Hardware) -> Combination:
        shape, dtype = call.x.shape, call.x.dtype
        heads = shape[1] if len(shape) == 3 else 1
        return Combination(self.name, hardware, dtype, dtype, heads=heads, dim=shape[-1], rows=size_class(shape[0]))

    def allocate(self, call: TransformCall) -> None:
        if call.out is None:
            call.out = call.x.new_empty(call.x.shape)

    def normalize(self, call: TransformCall) -> None:
        call.x = unit_stride(call.x)
        call.norm, call.rotary = with_unit_strides(call.norm), with_unit_strides(call.rotary)

    def sample(self, sample: Sample) -> dict[str, Any]:
        x = floats(sample.rows, sample.heads, sample.shape.dim or MODEL.rope_dim, dtype=sample.activation_dtype)
        return {"x": x, "rotary": Rotary(floats(CONTEXT, min(x.shape[2] // 2 * 2, MODEL.rope_dim)), ints(sample.rows))}


TRANSFORM = _Transform(TransformCall, transform)
