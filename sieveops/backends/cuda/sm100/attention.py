"""`sparse_attention` on Blackwell: which calls it takes. The kernel is in `attention_kernel`."""

from collections.abc import Callable, Iterable
from typing import Any

from sieveops._data.formats import FORMATS
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.triton import prepared
from sieveops.backends.triton.lib.shapes import MAX_FRONT, tiling_objections
from sieveops.dispatch import Combination

features = (
    "q_rope",
    "counts",
    "sink",
    "no_indices",
    "extra_cache",
    "value_dim",
    "batch_invariant",
    "return_lse",
    "return_max",
)
_SMALLEST_GROUP = 64  # its tiles were sized for no more scales a key


def objections(combination: Combination) -> list[str]:
    assert combination.dtype is not None
    reasons = [] if combination.dim >= MAX_FRONT else [f"needs rows of at least {MAX_FRONT}, got {combination.dim}"]
    for cache in filter(None, (combination.cache, combination.extra_cache)):
        layout = FORMATS[cache.format].layout(cache.dim)
        reasons += tiling_objections(combination.dtype, layout, cache.alignment, combination.dim, combination.value_dim)
        if 0 < layout.group < _SMALLEST_GROUP:
            reasons.append(f"needs scales that cover at least {_SMALLEST_GROUP} values, got format {cache.format}")
    return list(dict.fromkeys(reasons))


def variants() -> Iterable[KernelSpec]:
    return ()


def _function() -> Callable[[Any, Any], None]:
    from sieveops.backends.cuda.sm100.attention_kernel import sparse_attention

    return sparse_attention


run = prepared(_function)
