"""Converts between fp32 and stored elements. fp8 is held as uint8, since some devices have no such dtype.

Bit fields are masked and multiplied, never shifted: Ascend runs a shift on its slow side processor.
"""

import math

import torch
from torch import Tensor

from sieveops._data.elements import E4M3, ELEMENT_OF_DTYPE, MX_GROUP, Codec, Codecs, Element, Elements
from sieveops.backends.torch import limits

_EXPONENT_ONE = 1 << 23  # the lowest bit of fp32's exponent
_EXPONENT_MASK = 0xFF * _EXPONENT_ONE
_REBIAS = (127 - 7) << 3  # from fp32's exponent bias to e4m3's, above three mantissa bits
_SUBNORMAL_STEP = 2.0**-9


def decode(stored: Tensor, element: Element) -> Tensor:
    """Elements as fp32. `stored` has their dtype, or is their bytes."""
    if element is Elements.UE8M0:
        return (stored.int() * _EXPONENT_ONE).clamp_(min=_EXPONENT_ONE // 2).view(torch.float32)
    if element is Elements.E2M1:
        pairs = stored.int()
        return _decode_e2m1(torch.stack((pairs & 0xF, pairs // 16), -1).flatten(-2))
    if element is Elements.E4M3 and not limits.has_every_dtype(stored.device):
        return _decode_e4m3(stored.view(torch.uint8).int())
    return stored.view(element.dtype).float()


def widen(tensor: Tensor) -> Tensor:
    """`decode` for a tensor whose dtype names its elements."""
    return decode(tensor, ELEMENT_OF_DTYPE[tensor.dtype])


def encode(values: Tensor, element: Element) -> Tensor:
    """fp32 values rounded to the nearest even element. Those under 16 bits saturate, and floats come as bytes."""
    if element is Elements.UE8M0:
        return _biased_exponents(values).to(torch.uint8)
    if element is Elements.INT8:
        return values.round().clamp_(-element.largest, element.largest).to(torch.int8)
    if element.bits > 8:
        return values.to(element.dtype)
    values = values.clamp(-element.largest, element.largest)
    if element is Elements.E2M1:
        codes = _codes_of(values, mantissa_bits=1, bias=1, sign=0x8)
        return (codes[..., 0::2] + codes[..., 1::2] * 16).to(torch.uint8)
    if limits.has_every_dtype(values.device):
        return values.to(E4M3).view(torch.uint8)
    return _codes_of(values, mantissa_bits=3, bias=7, sign=0x80).to(torch.uint8)


def quantize(groups: Tensor, codec: Codec, scale: Element) -> tuple[Tensor, Tensor]:
    """Applies a codec along the last axis of fp32 `groups`: the elements, and the fp32 scales `[..., 1]`."""
    amax, largest = groups.abs().amax(-1, keepdim=True).clamp_(min=codec.amax_floor), codec.element.largest
    if codec.rule == "pow2":
        # A mantissa above that of the largest element must carry into the exponent.
        fraction, exponent = math.frexp(largest)
        carry = int((2 - 2 * fraction) * _EXPONENT_ONE) - 1
        rounded_up = (amax.view(torch.int32) + carry) & _EXPONENT_MASK
        scales = (rounded_up - (exponent - 1) * _EXPONENT_ONE).view(torch.float32)
    else:
        # CUDA would turn a division by a Python number into a product with its rounded reciprocal.
        scales = decode(encode(amax / torch.full_like(amax, largest), scale), scale)
    return encode(groups / scales, codec.element), scales


def rounded_to_mxfp4(values: Tensor) -> Tensor:
    elements, scales = quantize(values.unflatten(-1, (-1, MX_GROUP)), Codecs.MXFP4, Elements.UE8M0)
    return decode(elements, Elements.E2M1).mul_(scales).flatten(-2)


def _biased_exponents(values: Tensor) -> Tensor:
    """The exponent fields of fp32 values, as fp32."""
    return (values.view(torch.int32) & _EXPONENT_MASK).float().mul_(1 / _EXPONENT_ONE)


def _decode_e4m3(codes: Tensor) -> Tensor:
    magnitudes = codes & 0x7F
    normal = ((magnitudes + _REBIAS) * (_EXPONENT_ONE // 8)).view(torch.float32)
    values = torch.where(magnitudes < 8, magnitudes.float() * _SUBNORMAL_STEP, normal)
    return torch.where(codes > 0x7F, -values, values).masked_fill_(magnitudes == 0x7F, torch.nan)


def _decode_e2m1(codes: Tensor) -> Tensor:
    steps = (codes & 7).float()
    values = torch.maximum(steps / 2, torch.maximum(steps - 2, steps * 2 - 8))  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
    return torch.where(codes > 7, -values, values)


def _codes_of(values: Tensor, mantissa_bits: int, bias: int, sign: int) -> Tensor:
    """The nearest even codes of a small float type, as fp32. The values must lie in its range."""
    magnitudes, steps = values.abs(), 1 << mantissa_bits
    # Subnormals have the step of the lowest binade, and a value that rounds up to the next carries into the exponent.
    binades = (magnitudes.view(torch.int32) & _EXPONENT_MASK).view(torch.float32).clamp_(min=2.0 ** (1 - bias))
    codes = (magnitudes / binades).mul_(steps).round_() + (_biased_exponents(binades) - (128 - bias)) * steps
    return torch.where(values.view(torch.int32) < 0, codes + sign, codes)
