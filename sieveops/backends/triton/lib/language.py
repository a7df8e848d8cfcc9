"""Loops and float arithmetic that mean the same on every chip and in Triton's interpreter.

The interpreter gets bf16 arithmetic and most narrowing casts wrong, so those go through integer arithmetic there.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from sieveops.backends.triton.lib.internals import IS_INTERPRETING

INTERPRETED = tl.constexpr(IS_INTERPRETING)
MINUS_INFINITY = tl.constexpr(float("-inf"))
DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def constant(value: Any) -> Any:
    """For a field of a constant's dataclass. Triton 3.6 passes a bare object, such as an `Element`, to no function."""
    return value if INTERPRETED or value is None else tl.constexpr(value)


def _interpreted_span(start: Any, stop: Any, step: Any = 1, **hints: Any) -> Iterator[Any]:
    """Triton 3.6's interpreter cannot loop to a run-time bound under numpy 2.4."""
    index = tl.full((), 0, tl.int32) + start
    while index < stop:
        yield index
        index = index + step


span: Any = _interpreted_span if INTERPRETED else tl.range


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask` for a scalar condition, which the interpreter would turn into integers."""
    return tl.where(condition, mask, False)


@triton.jit
def ceil_div(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`ceil(count / size)`, without overflow near 2^31."""
    return tl.where(count > 0, (count - 1) // size + 1, 0)


@triton.jit
def split_range(count: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """The bounds of one of `splits` even parts of `range(count)`."""
    each = ceil_div(count, splits)
    return split * each, tl.minimum((split + 1) * each, count)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 rounded to the nearest even value of a float type."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype != DTYPE:
        x = narrow(widen(x), DTYPE)
    return x


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """In fp32. Choosing `other` after the load instead can make ptxas wait for each of a thread's loads in turn."""
    return widen(tl.load(pointers, mask, other=narrow(other, pointers.dtype.element_ty)))


@triton.jit
def store_float(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def opaque(value: tl.tensor) -> tl.tensor:
    """Hides from the compiler where a tensor of 16 or 32 bits came from. NVIDIA only."""
    PACK: tl.constexpr = 32 // value.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, is_pure=False, pack=PACK)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None, PRECISION: tl.constexpr = None) -> tl.tensor:
    if INTERPRETED:
        # In fp32, BLAS would round a row's product according to its place in the tile.
        product = tl.dot(widen(a).to(tl.float64), widen(b).to(tl.float64), out_dtype=tl.float64).to(tl.float32)
        if total is not None:
            product += total
    else:
        if PRECISION == "tf32x3":
            # Triton 3.6 lays out an operand by the width that it was loaded in, and from bytes mma.sync's is wrong.
            a, b = opaque(a), opaque(b)
        product = tl.dot(a, b, total, input_precision=PRECISION)
    return product
