"""The kernel for 16 heads a block: its variants and launches."""

from collections.abc import Iterator

from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout
from sieveops.backends.cuda.sm90.attention.plan import (
    MOST_SPLITS,
    Plan,
    Shape,
    TimeModel,
    kernel_spec,
    resident_clusters,
)

_HEADS = 16
_TILE = 32
_THREADS = 512
_SHARED_BYTES = 227 << 10
_TILE_MICROSECONDS, _TASK_MICROSECONDS = 0.6, 0.5
_SHORTEST_TASK_MICROSECONDS = 4.0  # a short row leaves no tiles in the pipeline to hide its start and end


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    yield _spec(keys)


def time_model(keys: KeyLayout) -> TimeModel:
    return TimeModel(_TASK_MICROSECONDS, _TILE_MICROSECONDS / _TILE, _SHORTEST_TASK_MICROSECONDS)


def plans(shape: Shape) -> Iterator[Plan]:
    spec, head_groups = _spec(shape.keys), -(-shape.heads // _HEADS)
    clusters = shape.rows * head_groups
    for splits in range(1, MOST_SPLITS + 1):
        if resident := resident_clusters(spec, _THREADS, _SHARED_BYTES, splits, shape.partition):
            tiles = -(-shape.columns // (_TILE * splits))
            waves, work = -(-clusters // resident), tiles * _TILE_MICROSECONDS
            # Unsplit, blocks stay for row after row, and one row's end overlaps the next one's start.
            time = 4.0 + waves * (work + _TASK_MICROSECONDS) if splits == 1 else waves * (work + 5.5)
            blocks = min(clusters, resident) if splits == 1 else clusters * splits
            yield Plan(time, spec, blocks, _THREADS, _SHARED_BYTES, head_groups, splits)


def invariant_plan(shape: Shape) -> Plan:
    """A launch in which a row's bits do not depend on the number of rows."""
    return next(plan for plan in plans(shape) if plan.splits == 2)


def _spec(keys: KeyLayout) -> KernelSpec:
    if keys.microscaled:  # the warps that score and sum see only widened keys
        keys = keys.widened._replace(microscaled=True)
    return kernel_spec("few_heads", keys, _SHARED_BYTES, "HMMA")
