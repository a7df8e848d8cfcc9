"""What the attention kernels have in common on the host: their variants, and the ways to launch one for a shape."""

from functools import cache
from typing import NamedTuple

from sieveops.backends.cuda.batch_view import BATCH_VIEW
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load

MOST_SPLITS = 16  # the largest cluster
_PARAMS = 2 * f"{BATCH_VIEW}3P4q" + 3 * "P2q" + "3Pf4i2I"


class Keys(NamedTuple):
    """How keys are stored: problem.cuh's FORMAT and ROPE."""

    format: str
    rope: bool

    @property
    def quantized(self) -> bool:
        return self.format.startswith("fp8")


ALL_KEYS = (
    *(Keys(format, rope) for format in ("bf16", "fp16", "fp8_mla") for rope in (True, False)),
    Keys("fp8_v4", False),
)


class Shape(NamedTuple):
    """All that the choice of a launch depends on. `columns` is the most keys that a row can have."""

    keys: Keys
    rows: int
    heads: int
    columns: int
    device: int


class Plan(NamedTuple):
    """One way to run a shape, and its modelled time."""

    microseconds: float
    spec: KernelSpec
    blocks: int
    threads: int
    shared_bytes: int
    head_groups: int
    splits: int  # the size of a cluster


def kernel_spec(design: str, keys: Keys, shared_bytes: int, opcode: str, **tuning: int) -> KernelSpec:
    defines: dict[str, int | str] = {"FORMAT": keys.format, "ROPE": int(keys.rope), "SHARED_BYTES": shared_bytes}
    defines.update(tuning)
    source = f"sm90/attention/{design}/kernel.cu"
    return KernelSpec(source, f"attention_{design}", _PARAMS, tuple(defines.items()), (opcode,))


@cache
def resident_clusters(spec: KernelSpec, threads: int, shared_bytes: int, cluster: int, device: int) -> int:
    return load(spec, device).resident_clusters(threads, shared_bytes, cluster)
