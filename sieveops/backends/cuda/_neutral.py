"""The ops whose kernels run on Hopper and Blackwell alike."""

from sieveops.backends.cuda._backend import OpModule

NEUTRAL_OPS: dict[str, OpModule] = {}
