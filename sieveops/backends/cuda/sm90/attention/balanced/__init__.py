"""Three launches for rows that may differ widely in length: cut the keys evenly, attend, and join the cut rows."""

from collections.abc import Iterator

from sieveops._data.elements import Element
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.sm90.attention import few_heads, many_heads
from sieveops.backends.cuda.sm90.attention.key_layout import VALUE_DIM, KeyLayout
from sieveops.backends.cuda.sm90.attention.plan import PARAMS, Plan, Shape, with_tasks

_THREADS = 256  # as in cut.cu and join.cu
_BOUNDARY_BYTES = 16


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    yield from (
        with_tasks(spec, "balanced_rows") for design in (few_heads, many_heads) for spec in design.variants(keys)
    )
    yield from (_spec(step, keys.operand) for step in ("cut", "join"))


def plans(shape: Shape) -> tuple[Plan, ...]:
    """In the order of their launch; none if a row's heads need more blocks than there are SMs."""
    unsplit = next((few_heads if shape.heads <= 16 else many_heads).plans(shape))
    workers = shape.partition.sms // unsplit.head_groups
    if not workers:
        return ()
    attend = unsplit._replace(
        spec=with_tasks(unsplit.spec, "balanced_rows"), blocks=unsplit.head_groups, workers=workers
    )
    small = attend._replace(threads=_THREADS, shared_bytes=0)
    cut = small._replace(spec=_spec("cut", shape.keys.operand), blocks=1, workers=1)
    join = small._replace(spec=_spec("join", shape.keys.operand), blocks=-(-shape.heads // (_THREADS // 32)))
    return cut, attend, join


def scratch_bytes(workers: int, heads: int) -> int:
    """Of scratch.cuh's `Scratch`."""
    return (workers + 1) * _BOUNDARY_BYTES + 2 * workers * heads * (2 * VALUE_DIM + 8)


def _spec(step: str, operand: Element) -> KernelSpec:
    defines = KeyLayout(VALUE_DIM, operand).defines
    return KernelSpec(f"sm90/attention/balanced/{step}.cu", f"attention_{step}", PARAMS, defines)
