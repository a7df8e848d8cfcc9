"""Backends made of CUDA C++, compiled by NVRTC."""

from sieveops.backends.cuda.sm90 import Sm90Backend
from sieveops.backends.cuda.sm100 import Sm100Backend
from sieveops.dispatch import Backend

BACKENDS: list[Backend] = [Sm90Backend(), Sm100Backend()]
