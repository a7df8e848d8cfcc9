"""Loops and number conversions that mean the same on every chip and in Triton's interpreter.

The interpreter gets bf16 arithmetic and most narrowing casts wrong, and SM80 has no e4m3 type, so those go through
integer arithmetic here.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from sieveops._data import elements

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

E4M3 = tl.constexpr(tl.float8e4nv)  # held in memory and registers as uint8
UE8M0 = tl.constexpr(tl.uint8)
MINUS_INFINITY = tl.constexpr(float("-inf"))

_AMAX_FLOOR = tl.constexpr(elements.AMAX_FLOOR)
_E4M3_MAX = tl.constexpr(elements.Elements.E4M3.largest)
_INT8_MAX = tl.constexpr(elements.Elements.INT8.largest)

DTYPES = {
    elements.E4M3: tl.float8e4nv,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
}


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
def blocks(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`ceil(count / size)`, without overflow near 2^31."""
    return tl.where(count > 0, (count - 1) // size + 1, 0)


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


@triton.jit
def e4m3_to_fp16(codes: tl.tensor, HAS_E4M3: tl.constexpr) -> tl.tensor:
    if HAS_E4M3:
        value = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In fp16's fields a code reads 2^-8 times its value, subnormals too. Only NaN's code carries into bit 14.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        bits = (bits & -0x4080) | (((bits & 0x3F80) + 0x80) & 0x4000)
        value = bits.to(tl.float16, bitcast=True) * 256.0
    return value


@triton.jit
def decode(stored: tl.tensor, DTYPE: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """Stored elements of `DTYPE` as fp32."""
    if DTYPE == E4M3:
        value = e4m3_to_fp16(stored, HAS_E4M3).to(tl.float32)
    elif DTYPE == UE8M0:
        value = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif tl.int8 == DTYPE:
        value = stored.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        value = widen(stored)
    return value


@triton.jit
def _e4m3_pair(bits: tl.tensor) -> tl.tensor:
    """`e4m3_to_fp16`'s integer steps on bytes 1 and 3 of each word at once, without its last factor."""
    magnitudes = (bits >> 1) & 0x3F803F80
    pair = magnitudes | (bits & -0x7FFF8000) | ((magnitudes + 0x00800080) & 0x40004000)
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def decode_words(words: tl.tensor, DTYPE: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """`decode` for `[rows, n]` words of four 8-bit elements each."""
    if DTYPE == E4M3 and not HAS_E4M3:
        values = widen(tl.join(_e4m3_pair(words << 8), _e4m3_pair(words)) * 256.0)
    else:
        even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
        values = decode(tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))), DTYPE, HAS_E4M3)
    return values.reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def encode(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 rounded to the nearest even element of `DTYPE`. The 8-bit types saturate."""
    if DTYPE == E4M3:
        magnitude = tl.minimum(tl.abs(x), _E4M3_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # fp32's step at 2^14 is e4m3's smallest, so the addition rounds.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        stored = (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    elif DTYPE == UE8M0:
        stored = (x.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    elif tl.int8 == DTYPE:
        # fp32's step at 1.5 x 2^23 is 1.
        clamped = tl.minimum(tl.maximum(x, -_INT8_MAX), _INT8_MAX)
        stored = (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        stored = narrow(x, DTYPE)
    return stored


@triton.jit
def scale_for(amax: tl.tensor, DTYPE: tl.constexpr, SCALE_DTYPE: tl.constexpr) -> tl.tensor:
    """The writers' scale, in fp32, for a group of `DTYPE` elements."""
    amax = tl.maximum(amax, _AMAX_FLOOR)
    if DTYPE == E4M3:
        # 448 is 1.75 x 2^8, so a mantissa above 1.75 must carry into the exponent.
        scale = ((((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8) << 23).to(tl.float32, bitcast=True)
    else:
        scale = tl.div_rn(amax, tl.full(amax.shape, _INT8_MAX, tl.float32)).to(SCALE_DTYPE).to(tl.float32)
    return scale
