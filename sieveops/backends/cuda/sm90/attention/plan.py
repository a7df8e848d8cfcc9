"""What the attention kernels have in common on the host: their variants, and the ways to launch one for a shape."""

from functools import cache
from typing import NamedTuple

from sieveops.backends.cuda.batch_view import BATCH_VIEW
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, U32, Array, Struct
from sieveops.backends.cuda.partition import Partition
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout

MOST_SPLITS = 16  # the largest cluster
KEY_SOURCE = Struct(
    "KeySource",
    batch=BATCH_VIEW,
    records=POINTER,
    indices=POINTER,
    counts=POINTER,
    page_stride=I64,
    token_stride=I64,
    index_stride=I64,
    width=I64,
)
HEAD_ROWS = Struct("HeadRows", data=POINTER, row_stride=I64, head_stride=I64)
GROUPS = Struct("Groups", masks=POINTER, given_up=POINTER, direct_list=POINTER, mask_words=I32, head_shift=I32)
PARAMS = Struct(
    "Params",
    sources=Array(KEY_SOURCE, 2),
    q=HEAD_ROWS,
    q_tail=HEAD_ROWS,
    out=HEAD_ROWS,
    sink=POINTER,
    lse=POINTER,
    max=POINTER,
    scale_log2=F32,
    num_sources=I32,
    heads=I32,
    head_groups=I32,
    splits=I32,
    first_task=U32,
    end_task=U32,
    fp4_sources=U32,
    list=POINTER,
    groups=GROUPS,
    workers=I32,
    scratch=POINTER,
)


class Shape(NamedTuple):
    """All that the choice of a launch depends on. `columns` is the most keys that a row can have."""

    keys: KeyLayout
    rows: int
    heads: int
    columns: int
    partition: Partition
    may_be_skewed: bool = False  # whether a few rows may have far more keys than the rest


class TimeModel(NamedTuple):
    """The microseconds of an unsplit task."""

    fixed: float
    per_key: float
    least: float = 0.0


class Plan(NamedTuple):
    """One way to run a shape, and its modelled time."""

    microseconds: float
    spec: KernelSpec
    blocks: int  # along x
    threads: int
    shared_bytes: int
    head_groups: int
    splits: int  # the size of a cluster
    workers: int = 0  # along y, in a balanced launch


def kernel_spec(design: str, keys: KeyLayout, shared_bytes: int, opcode: str) -> KernelSpec:
    defines = (*keys.defines, ("SHARED_BYTES", shared_bytes))
    return KernelSpec(f"sm90/attention/{design}/kernel.cu", f"attention_{design}", PARAMS, defines, (opcode,))


def with_tasks(spec: KernelSpec, tasks: str) -> KernelSpec:
    """The variant for one of problem.cuh's `Tasks`."""
    return spec._replace(defines=(*spec.defines, ("TASKS", tasks)))


@cache
def resident_clusters(spec: KernelSpec, threads: int, shared_bytes: int, cluster: int, partition: Partition) -> int:
    return load(spec, partition.device).resident_clusters(threads, shared_bytes, cluster, partition)
