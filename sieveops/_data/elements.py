"""The types of stored numbers, and the rules by which writers scale them."""

from dataclasses import dataclass
from typing import Literal

import torch

E4M3 = torch.float8_e4m3fn
BYTE = torch.uint8
AMAX_FLOOR = 1e-4
MX_GROUP = 32  # values under one scale in the MX codecs


@dataclass(frozen=True)
class Element:
    """One kind of stored number. `dtype` is PyTorch's type for it, or uint8 where PyTorch has none.

    Elements under a byte are packed from the low bits up.
    """

    name: str
    bits: int
    dtype: torch.dtype
    largest: float


class Elements:
    BF16 = Element("bf16", 16, torch.bfloat16, torch.finfo(torch.bfloat16).max)
    FP16 = Element("fp16", 16, torch.float16, torch.finfo(torch.float16).max)
    FP32 = Element("fp32", 32, torch.float32, torch.finfo(torch.float32).max)
    E4M3 = Element("e4m3", 8, E4M3, 448.0)
    INT8 = Element("int8", 8, torch.int8, 127.0)
    UE8M0 = Element("ue8m0", 8, BYTE, 2.0**127)
    E2M1 = Element("e2m1", 4, BYTE, 6.0)


ELEMENT_OF_DTYPE = {
    element.dtype: element for element in (Elements.BF16, Elements.FP16, Elements.FP32, Elements.E4M3, Elements.INT8)
}


@dataclass(frozen=True)
class Codec:
    """How a group of values becomes elements and their scale.

    With `bound = max(amax, amax_floor) / element.largest`, the `rule` is one of:

    - "none": there is no scale;
    - "fixed": the caller sets one scale for the whole cache;
    - "pow2": the smallest power of two that is at least `bound`;
    - "absmax": `bound`, rounded to the scale's element.
    """

    element: Element
    rule: Literal["none", "fixed", "pow2", "absmax"] = "none"
    amax_floor: float = AMAX_FLOOR

    @property
    def computes_scales(self) -> bool:
        return self.rule in ("pow2", "absmax")


class Codecs:
    FP8_FIXED = Codec(Elements.E4M3, "fixed")
    FP8_POW2 = Codec(Elements.E4M3, "pow2")
    INT8_ABSMAX = Codec(Elements.INT8, "absmax")
    MXFP4 = Codec(Elements.E2M1, "pow2", 6 * 2.0**-126)
    NVFP4 = Codec(Elements.E2M1, "absmax", 6 * 2.0**-9)


QUERY_CODECS = {codec.element.dtype: codec for codec in (Codecs.FP8_POW2, Codecs.INT8_ABSMAX)}
