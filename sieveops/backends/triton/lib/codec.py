"""Every stored element and scale rule, keyed by the formats' own `Element` and `Codec`.

An element is held in memory and registers as its `stored_type`; an e2m1 has a byte to itself only in registers. SM80
has no e4m3 type and the interpreter misrounds to it, so integer arithmetic stands in wherever `HAS_E4M3` is false.
"""

import math
from typing import Any

import triton
import triton.language as tl

from sieveops._data.elements import Codec, Element, Elements
from sieveops.backends.triton.lib.language import narrow, widen

BF16, FP16, FP32 = tl.constexpr(Elements.BF16), tl.constexpr(Elements.FP16), tl.constexpr(Elements.FP32)
E4M3, INT8, UE8M0 = tl.constexpr(Elements.E4M3), tl.constexpr(Elements.INT8), tl.constexpr(Elements.UE8M0)
E2M1 = tl.constexpr(Elements.E2M1)
_E2M1_REBIAS = tl.constexpr(2.0**14)


@triton.constexpr_function
def stored_type(element: Element) -> Any:
    types = {"bf16": tl.bfloat16, "fp16": tl.float16, "fp32": tl.float32, "int8": tl.int8}
    return types.get(element.name, tl.uint8)


@triton.constexpr_function
def operand_type(element: Element) -> Any:
    """The type in which the tensor cores take an element."""
    return tl.float8e4nv if element.name == "e4m3" else stored_type(element)


@triton.constexpr_function
def element_of(codec: Codec) -> Element:
    return codec.element


@triton.constexpr_function
def elements_in(bits: int, element: Element) -> int:
    return bits // element.bits


@triton.constexpr_function
def _largest(element: Element) -> float:
    return element.largest


@triton.constexpr_function
def _largest_bits(element: Element) -> int:
    """The fp32 bits of the element's largest value, less the exponent's bias."""
    fraction, exponent = math.frexp(element.largest)
    return ((exponent - 1) << 23) + int((2 * fraction - 1) * (1 << 23))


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
def _e2m1_pair(bits: tl.tensor) -> tl.tensor:
    """The low nibble of each half of a word in fp16's fields, where it reads 2^-14 times its value."""
    return ((bits << 9) & 0x0E000E00) | ((bits << 12) & -0x7FFF8000)


@triton.jit
def decode(stored: tl.tensor, ELEMENT: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """Stored elements as fp32."""
    if ELEMENT == E4M3:
        value = e4m3_to_fp16(stored, HAS_E4M3).to(tl.float32)
    elif ELEMENT == UE8M0:
        value = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif ELEMENT == E2M1:
        value = widen(_e2m1_pair(stored.to(tl.int32)).to(tl.int16).to(tl.float16, bitcast=True) * _E2M1_REBIAS)
    elif ELEMENT == INT8:
        value = stored.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        tl.static_assert(stored_type(ELEMENT).is_floating(), "this element has no decoder")
        value = widen(stored)
    return value


@triton.jit
def _e4m3_pair(bits: tl.tensor) -> tl.tensor:
    """`e4m3_to_fp16`'s integer steps on bytes 1 and 3 of each word at once, without its last factor."""
    magnitudes = (bits >> 1) & 0x3F803F80
    pair = magnitudes | (bits & -0x7FFF8000) | ((magnitudes + 0x00800080) & 0x40004000)
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def _e2m1_halves(bits: tl.tensor) -> tl.tensor:
    pair = _e2m1_pair(bits)
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def decode_words(words: tl.tensor, ELEMENT: tl.constexpr, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """`decode` for `[rows, n]` int32 words of packed elements."""
    if ELEMENT == E4M3 and not HAS_E4M3:
        values = widen(tl.join(_e4m3_pair(words << 8), _e4m3_pair(words)) * 256.0)
    elif ELEMENT == E2M1:
        even = tl.join(_e2m1_halves(words), _e2m1_halves(words >> 8))
        odd = tl.join(_e2m1_halves(words >> 4), _e2m1_halves(words >> 12))
        values = widen(tl.join(even, odd) * _E2M1_REBIAS)
    else:
        even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
        odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
        values = decode(tl.join(even, odd), ELEMENT, HAS_E4M3)
    return values.reshape(words.shape[0], elements_in(32, ELEMENT) * words.shape[1])


@triton.jit
def encode(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """fp32 rounded to the nearest even element. Those under 16 bits saturate; a ue8m0 must be a power of two."""
    if ELEMENT == E4M3:
        magnitude = tl.minimum(tl.abs(x), _largest(ELEMENT))
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # fp32's step at 2^14 is e4m3's smallest, so the addition rounds.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        stored = (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    elif ELEMENT == E2M1:
        magnitude = tl.minimum(tl.abs(x), _largest(ELEMENT))
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x1FFFFF + ((bits >> 22) & 1)) >> 22) - ((127 - 1) << 1)
        subnormal = (magnitude + 4194304.0).to(tl.int32, bitcast=True) & 0x3  # fp32's step at 2^22 is 0.5
        sign = (x.to(tl.int32, bitcast=True) >> 28) & 0x8
        stored = (tl.where(magnitude < 1.0, subnormal, normal) | sign).to(tl.uint8)
    elif ELEMENT == UE8M0:
        stored = (x.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    elif ELEMENT == INT8:
        # fp32's step at 1.5 x 2^23 is 1.
        clamped = tl.minimum(tl.maximum(x, -_largest(ELEMENT)), _largest(ELEMENT))
        stored = (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        tl.static_assert(stored_type(ELEMENT).is_floating(), "this element has no encoder")
        stored = narrow(x, stored_type(ELEMENT))
    return stored


@triton.jit
def pack(stored: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """`[rows, n]` encoded elements as they lie in memory."""
    if ELEMENT == E2M1:
        low, high = stored.reshape(stored.shape[0], stored.shape[1] // 2, 2).split()
        stored = low | (high << 4)
    return stored


@triton.jit
def scale_for(amax: tl.tensor, CODEC: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """The writers' scale for a group, in fp32, which is stored as the element `SCALE`."""
    amax = tl.maximum(amax, CODEC.amax_floor)
    if CODEC.rule == "pow2":
        # A mantissa above that of the largest element carries into the exponent.
        bits = amax.to(tl.int32, bitcast=True) + (0x7FFFFF - _largest_bits(CODEC.element))
        scale = (bits >> 23 << 23).to(tl.float32, bitcast=True)
    else:
        tl.static_assert(CODEC.rule == "absmax", "this rule has no writer")
        bound = tl.div_rn(amax, tl.full(amax.shape, _largest(CODEC.element), tl.float32))
        scale = decode(encode(bound, SCALE), SCALE, False)
    return scale


@triton.jit
def quantize(x: tl.tensor, scales: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """`x / scales` as the codec's elements."""
    if CODEC.rule == "pow2":
        scaled = x * ((254 << 23) - scales.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)  # exactly 1 / scale
    else:
        scaled = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
    return encode(scaled, element_of(CODEC))
