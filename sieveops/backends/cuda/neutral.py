"""The ops whose kernels run on Hopper and Blackwell alike."""

from sieveops.backends.cuda.backend import OpModule
from sieveops.backends.cuda.portable import PORTABLE_OPS
from sieveops.backends.cuda.topk import TOPK_OPS

NEUTRAL_OPS: dict[str, OpModule] = {**PORTABLE_OPS, **TOPK_OPS}
