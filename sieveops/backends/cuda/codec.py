"""The elements that include/codec.cuh converts, as kernels are told of them."""

import torch

from sieveops._data.elements import ELEMENT_OF_DTYPE, Element, Elements
from sieveops.backends.cuda.params import Enum

ELEMENTS = (Elements.BF16, Elements.FP16, Elements.FP32, Elements.E4M3, Elements.INT8, Elements.UE8M0, Elements.E2M1)
CHUNK = 8  # codec::CHUNK

# A field that names an element at run time, and what fills it.
ELEMENT = Enum("codec::Element", [element.name.upper() for element in ELEMENTS])
CODE_OF_NAME = {element.name: code for code, element in enumerate(ELEMENTS)}
CODE_OF_DTYPE = {dtype: CODE_OF_NAME[element.name] for dtype, element in ELEMENT_OF_DTYPE.items()}


def constant(element: Element | torch.dtype) -> str:
    """The element in C++, for a macro that fixes it when a kernel compiles."""
    return f"codec::{(element if isinstance(element, Element) else ELEMENT_OF_DTYPE[element]).name.upper()}"
