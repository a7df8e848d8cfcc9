"""The compiled variants of the two attention kernels."""

from functools import cache
from typing import NamedTuple

from sieveops.backends.cuda._batch_view import BATCH_VIEW
from sieveops.backends.cuda._jit import KernelSpec

_PARAMS = 2 * f"{BATCH_VIEW}3P4q" + 3 * "P2q" + "3Pf4i"


class Keys(NamedTuple):
    """How keys are stored: problem.cuh's FORMAT and ROPE."""

    format: str
    rope: bool

    @property
    def quantized(self) -> bool:
        return self.format.startswith("fp8")


class Design(NamedTuple):
    """A kernel and the shape of its blocks."""

    spec: KernelSpec
    heads: int
    tile: int
    threads: int
    shared_bytes: int


ALL_KEYS = (
    *(Keys(format, rope) for format in ("bf16", "fp16", "fp8_mla") for rope in (True, False)),
    Keys("fp8_v4", False),
)


@cache
def few_heads(keys: Keys) -> Design:
    tile, stages = (32, 4) if keys.quantized else (16, 5)
    shared_bytes = 104 << 10
    spec = _spec("few_heads", keys, shared_bytes, "HMMA", TILE=tile, STAGES=stages)
    return Design(spec, 16, tile, 256, shared_bytes)


@cache
def many_heads(keys: Keys) -> Design:
    shared_bytes = 227 << 10
    spec = _spec("many_heads", keys, shared_bytes, "HGMMA", HELD_HALVES=0 if keys.quantized else 1)
    return Design(spec, 64, 64, 384, shared_bytes)


def _spec(kernel: str, keys: Keys, shared_bytes: int, opcode: str, **tuning: int) -> KernelSpec:
    defines: dict[str, int | str] = {"FORMAT": keys.format, "ROPE": int(keys.rope), "SHARED_BYTES": shared_bytes}
    defines.update(tuning)
    return KernelSpec(f"sm90/attention/{kernel}.cu", f"attention_{kernel}", _PARAMS, tuple(defines.items()), (opcode,))
