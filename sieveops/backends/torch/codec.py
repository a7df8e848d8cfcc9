"""Converts between fp32 and stored elements. fp8 is held as uint8, since some devices have no such dtype.

Bit fields are masked and multiplied, never shifted: Ascend runs a shift on its slow side processor.
"""

import math

import torch
from torch import Tensor

from sieveops._data.elements import E4M3, ELEMENT_OF_DTYPE, Codec, Element, Elements
from sieveops.backends.torch import limits

_EXPONENT_ONE = 1 << 23  # the lowest bit of fp32's exponent
_EXPONENT_MASK = 0xFF * _EXPONENT_ONE
_REBIAS = (127 - 7) << 3  # from fp32's exponent bias to e4m3's, above three mantissa bits
_SUBNORMAL_STEP = 2.0**-9


def decode(stored: Tensor, element: Element) -> Tensor:
    """Elements as fp32. `stored` has their dtype, or is their bytes."""
    if element is Elements.UE8M0:
        return (stored.int() * _EXPONENT_ONE).clamp_(min=_EXPONENT_ONE // 2).view(torch.float32)
    if element is Elements.E4M3 and not limits.has_every_dtype(stored.device):
        return _decode_e4m3(stored.view(torch.uint8).int())
    return stored.view(element.dtype).float()


def widen(tensor: Tensor) -> Tensor:
    """`decode` for a tensor whose dtype names its elements."""
    return decode(tensor, ELEMENT_OF_DTYPE[tensor.dtype])


def encode(values: Tensor, element: Element) -> Tensor:
    """fp32 values rounded to the nearest even element. The 8-bit types saturate, and fp8 comes as uint8."""
    if element is Elements.UE8M0:
        return _biased_exponents(values).to(torch.uint8)
    if element is Elements.INT8:
        return values.round().clamp_(-element.largest, element.largest).to(torch.int8)
    if element is not Elements.E4M3:
        return values.to(element.dtype)
    values = values.clamp(-element.largest, element.largest)
    return values.to(E4M3).view(torch.uint8) if limits.has_every_dtype(values.device) else _encode_e4m3(values)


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


def _biased_exponents(values: Tensor) -> Tensor:
    """The exponent fields of fp32 values, as fp32."""
    return (values.view(torch.int32) & _EXPONENT_MASK).float().mul_(1 / _EXPONENT_ONE)


def _decode_e4m3(codes: Tensor) -> Tensor:
    magnitudes = codes & 0x7F
    normal = ((magnitudes + _REBIAS) * (_EXPONENT_ONE // 8)).view(torch.float32)
    values = torch.where(magnitudes < 8, magnitudes.float() * _SUBNORMAL_STEP, normal)
    return torch.where(codes > 0x7F, -values, values).masked_fill_(magnitudes == 0x7F, torch.nan)


def _encode_e4m3(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    # Subnormals have the step of the lowest binade, and a value that rounds up to 16 steps carries into the exponent.
    binades = (magnitudes.view(torch.int32) & _EXPONENT_MASK).view(torch.float32).clamp_(min=8 * _SUBNORMAL_STEP)
    codes = (magnitudes / binades).mul_(8).round_() + (_biased_exponents(binades) * 8 - (_REBIAS + 8))
    return torch.where(values.view(torch.int32) < 0, codes + 0x80, codes).to(torch.uint8)
