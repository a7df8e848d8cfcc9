"""Converts between fp32 and stored elements. fp8 is held as uint8, since some devices have no such dtype."""

import math

import torch
from torch import Tensor

from sieveops._data.elements import E4M3, ELEMENT_OF_DTYPE, Codec, Element, Elements
from sieveops.backends.torch import limits

_REBIAS = (127 - 7) << 3  # from fp32's exponent bias to e4m3's, above three mantissa bits
_SUBNORMAL_STEP = 2.0**-9


def decode(stored: Tensor, element: Element) -> Tensor:
    """Elements as fp32. `stored` has their dtype, or is their bytes."""
    if element is Elements.UE8M0:
        return (stored.int() << 23).clamp_(min=1 << 22).view(torch.float32)
    if element is Elements.E4M3 and not limits.has_every_dtype(stored.device):
        return _decode_e4m3(stored.view(torch.uint8).int())
    return stored.view(element.dtype).float()


def widen(tensor: Tensor) -> Tensor:
    """`decode` for a tensor whose dtype names its elements."""
    return decode(tensor, ELEMENT_OF_DTYPE[tensor.dtype])


def encode(values: Tensor, element: Element) -> Tensor:
    """fp32 values rounded to the nearest even element. The 8-bit types saturate, and fp8 comes as uint8."""
    if element is Elements.UE8M0:
        return (values.view(torch.int32) >> 23).to(torch.uint8)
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
        carry = int((2 - 2 * fraction) * (1 << 23)) - 1
        scales = ((((amax.view(torch.int32) + carry) >> 23) - (exponent - 1)) << 23).view(torch.float32)
    else:
        # CUDA would turn a division by a Python number into a product with its rounded reciprocal.
        scales = decode(encode(amax / torch.full_like(amax, largest), scale), scale)
    return encode(groups / scales, codec.element), scales


def _decode_e4m3(codes: Tensor) -> Tensor:
    magnitudes = codes & 0x7F
    normal = ((magnitudes + _REBIAS) << 20).view(torch.float32)
    values = torch.where(magnitudes < 8, magnitudes.float() * _SUBNORMAL_STEP, normal)
    return torch.where(codes > 0x7F, -values, values).masked_fill_(magnitudes == 0x7F, torch.nan)


def _encode_e4m3(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    bits = magnitudes.view(torch.int32)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - _REBIAS
    codes = torch.where(magnitudes < 8 * _SUBNORMAL_STEP, (magnitudes / _SUBNORMAL_STEP).round_().int(), normal)
    return torch.where(values.view(torch.int32) < 0, codes + 0x80, codes).to(torch.uint8)
