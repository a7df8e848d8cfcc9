"""What the two prefill routes share on the host."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import F32, I32, POINTER, Struct, Values
from sieveops.backends.cuda.sm90.attention.plan import GROUPS, KEY_SOURCE, PARAMS, Plan, Shape
from sieveops.dispatch import SparseAttentionCall

THREADS = 1024  # as in route.cuh
SCRATCH_BYTES = 256 << 20
TIME_MODEL = Struct("TimeModel", fixed=F32, per_key=F32, least=F32)
ROUTES = Struct(
    "Routes",
    fast=POINTER,
    direct=POINTER,
    items=I32,
    rows_each=I32,
    rows=I32,
    fast_tasks_each=I32,
    direct_tasks_each=I32,
    blocks=I32,
)

# It takes the call, its `KEY_SOURCE` and the `PARAMS` that every launch shares. It returns its lists, for tests.
Route = Callable[[SparseAttentionCall, Values, dict[str, Any]], Tensor]


def helper_spec(name: str, params: Struct, *defines: tuple[str, int | str]) -> KernelSpec:
    return KernelSpec(f"sm90/attention/prefill/{name}.cu", name, params, defines)


class Workspace:
    """Named runs of 32-bit words in one allocation. The first two are the lists, which begin with their lengths."""

    def __init__(self, rows: int, **words: int) -> None:
        self._names = ("fast", "direct", *words)
        *starts, self._words = accumulate(
            (-(-each // 4) * 4 for each in (rows + 1, rows + 1, *words.values())), initial=0
        )
        self._offsets = [4 * start for start in starts]

    def allocate(self, near: Tensor) -> tuple[Tensor, dict[str, int]]:
        """The memory, which must be held until the last launch is queued, and each run's address."""
        memory = near.new_empty(self._words, dtype=torch.int32)
        base = memory.data_ptr()
        return memory, {name: base + offset for name, offset in zip(self._names, self._offsets, strict=True)}


def listed_launch(spec: KernelSpec, plan: Plan, shape: Shape) -> Callable[..., None]:
    """What launches a variant of an unsplit plan's kernel, given one source, its list and the other `PARAMS`."""
    kernel, no_source = load(spec, shape.partition.device), KEY_SOURCE.zeros
    fixed = {"groups": GROUPS.zeros, "first_task": 0, "end_task": shape.rows, "workers": 0, "scratch": 0}
    fill = PARAMS.partial(num_sources=1, head_groups=plan.head_groups, splits=1, **fixed)

    def launch(source: Values, **fields: Any) -> None:
        kernel.launch((plan.blocks, 1, 1), plan.threads, plan.shared_bytes, fill(sources=source + no_source, **fields))

    return launch
