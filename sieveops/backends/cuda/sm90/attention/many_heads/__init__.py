"""The kernel for 64 heads a block: its variants and launches."""

from collections.abc import Iterator
from functools import cache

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

_HEADS = 64
_TILE = 64
_THREADS = 384
_SHARED_BYTES = 227 << 10
_TASK_MICROSECONDS = 3.0


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    yield _spec(keys)


def time_model(keys: KeyLayout) -> TimeModel:
    return TimeModel(_TASK_MICROSECONDS, (2.1 if keys.fp8_dim else 1.6) / _TILE)


def plans(shape: Shape) -> Iterator[Plan]:
    spec, head_groups = _spec(shape.keys), -(-shape.heads // _HEADS)
    clusters, tile_microseconds = shape.rows * head_groups, time_model(shape.keys).per_key * _TILE
    for splits in range(1, MOST_SPLITS + 1):
        if resident := resident_clusters(spec, _THREADS, _SHARED_BYTES, splits, shape.partition):
            tiles = -(-shape.columns // (_TILE * splits))
            waves, work = -(-clusters // resident), tiles * tile_microseconds
            # Unsplit, blocks stay for row after row, and one row's end overlaps the next one's start.
            time = 6.0 + waves * (work + _TASK_MICROSECONDS) if splits == 1 else waves * (work + 9.2 + 0.1 * splits)
            blocks = min(clusters, resident) if splits == 1 else clusters * splits
            yield Plan(time, spec, blocks, _THREADS, _SHARED_BYTES, head_groups, splits)


def invariant_plan(shape: Shape) -> Plan:
    """A launch in which a row's bits do not depend on the number of rows."""
    return next(plan for plan in plans(shape) if plan.splits == 2)


@cache
def _spec(keys: KeyLayout) -> KernelSpec:
    return kernel_spec("many_heads", keys, _SHARED_BYTES, "HGMMA")
