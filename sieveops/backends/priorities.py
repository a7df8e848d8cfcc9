"""How the built-in backends rank. Among those that support a call, the highest wins."""

from enum import IntEnum


class Priority(IntEnum):
    VENDOR_ON_BLACKWELL = 60  # there it is the vendors' kernels that have been run, and not ours
    CUDA = 50
    ASCEND = 50
    VENDOR = 40  # our Hopper kernels measure faster
    TRITON = 20
    TORCH = 0
    VENDOR_IF_FORCED = -1  # right only for some caches
    IF_FORCED = -10  # for checking: interpreted, or on another chip than its own
