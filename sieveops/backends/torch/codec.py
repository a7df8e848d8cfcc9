"""Converts between fp32 and stored elements. fp8 is held as uint8, since some devices have no such dtype."""

import torch
from torch import Tensor

from sieveops._data.formats import AMAX_FLOOR, E4M3, E4M3_MAX, INT8_MAX, UE8M0
from sieveops.backends.torch import limits

_REBIAS = (127 - 7) << 3  # from fp32's exponent bias to e4m3's, above three mantissa bits
_SUBNORMAL_STEP = 2.0**-9


def decode(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Elements of `dtype` as fp32. `stored` has that dtype or is their bytes; uint8 stands for ue8m0."""
    if dtype == UE8M0:
        return (stored.int() << 23).clamp_(min=1 << 22).view(torch.float32)
    if dtype == E4M3 and not limits.has_every_dtype(stored.device):
        return _decode_e4m3(stored.view(torch.uint8).int())
    return stored.view(dtype).float()


def encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 values rounded to the nearest even element of `dtype`. The 8-bit types saturate, and fp8 comes as uint8."""
    if dtype == UE8M0:
        return (values.view(torch.int32) >> 23).to(torch.uint8)
    if dtype == torch.int8:
        return values.round().clamp_(-INT8_MAX, INT8_MAX).to(torch.int8)
    if dtype != E4M3:
        return values.to(dtype)
    values = values.clamp(-E4M3_MAX, E4M3_MAX)
    return values.to(E4M3).view(torch.uint8) if limits.has_every_dtype(values.device) else _encode_e4m3(values)


def quantize(groups: Tensor, dtype: torch.dtype, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Applies the writers' rule along the last axis of fp32 `groups`: the elements, and the fp32 scales `[..., 1]`."""
    amax = groups.abs().amax(-1, keepdim=True).clamp_(min=AMAX_FLOOR)
    if dtype == E4M3:
        # 448 is 1.75 x 2^8, so a mantissa above 1.75 must carry into the exponent.
        scales = ((((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8) << 23).view(torch.float32)
    else:
        # CUDA would turn a division by a Python number into a product with its rounded reciprocal.
        scales = (amax / torch.full_like(amax, INT8_MAX)).to(scale_dtype).float()
    return encode(groups / scales, dtype), scales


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
