"""`indexer_logits` on Blackwell: which calls it takes. The kernel is in `logits_kernel`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.sm100.boxes import SMALLEST_BOX
from sieveops.backends.triton import prepared
from sieveops.backends.triton.lib.shapes import INDEX_DIMS, alignment_objections
from sieveops.dispatch import Combination

features = ("out_dtype",)

MAX_HEADS = 64


def objections(combination: Combination) -> list[str]:
    cache = combination.cache
    assert cache is not None
    layout = FORMATS[cache.format].layout(cache.dim)
    reasons = alignment_objections(cache.alignment)
    if cache.dim not in INDEX_DIMS:
        reasons.append(f"needs keys of width {' or '.join(map(str, INDEX_DIMS))}, got {cache.dim}")
    if layout.values.dtype not in (E4M3, torch.bfloat16, torch.float16):
        reasons.append(f"needs fp8, bf16 or fp16 keys, got format {cache.format}")
    elif combination.dtype != layout.values.dtype:
        reasons.append(f"needs a query of the keys' type {layout.values.dtype}, got {combination.dtype}")
    if combination.heads > MAX_HEADS:
        reasons.append(f"needs at most {MAX_HEADS} heads, got {combination.heads}")
    if cache.addressing == "paged":
        if cache.page_size % SMALLEST_BOX:
            reasons.append(f"needs a page size that is a multiple of {SMALLEST_BOX}, got {cache.page_size}")
    elif layout.planar or cache.packing != "cache":
        reasons.append(f"needs packed keys to be one contiguous run, got pages of format {cache.format}")
    return reasons


def variants() -> Iterable[KernelSpec]:
    return ()


def _function() -> Callable[[Any, Any], None]:
    from sieveops.backends.cuda.sm100.logits_kernel import indexer_logits

    return indexer_logits


run = prepared(_function)
