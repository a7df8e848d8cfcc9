"""The launch that follows attention's when the caller asks for the lse."""

from collections.abc import Iterator

from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout
from sieveops.backends.cuda.sm90.attention.plan import PARAMS, Plan, Shape

_THREADS = 256  # as in refine_lse.cu


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    yield KernelSpec("sm90/attention/refine_lse.cu", "refine_lse", PARAMS, keys.defines)


def plan(shape: Shape) -> Plan:
    (spec,) = variants(shape.keys)
    return Plan(
        microseconds=1.0, spec=spec, blocks=shape.rows, threads=_THREADS, shared_bytes=0, head_groups=1, splits=1
    )
