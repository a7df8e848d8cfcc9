"""Which calls the tiled kernels take. Selection asks, so this imports no Triton."""

import torch

from sieveops._data.elements import Elements
from sieveops._data.formats import FORMATS
from sieveops._data.layout import Layout
from sieveops.dispatch import Combination

VECTOR_ALIGNMENT = 16
INDEX_DIMS = (32, 64, 128)
MAX_INDEX_HEADS = 128
MAX_FRONT, MAX_TAIL = 512, 64  # attention cuts a row in two, since a tile's width is a power of two
_WIDTH_STEP = 16  # keeps every load and store whole


def operand_dtype(query: torch.dtype, layout: Layout, has_e4m3: bool) -> torch.dtype | None:
    """The narrowest tensor-core type that holds both the indexer's query and its keys exactly, if there is one."""
    key = layout.values.dtype
    if layout.scales and layout.scales.count > 1:
        if layout.scales.element is not Elements.UE8M0:
            return None
        key = torch.bfloat16  # scales that are powers of two go into its exponent
    if query == key and query.itemsize == 1 and (query == torch.int8 or has_e4m3):
        return query
    wide = {dtype for dtype in (query, key) if dtype.itemsize > 1} or {torch.float16}
    return wide.pop() if len(wide) == 1 and torch.float32 not in wide else None


def alignment_objections(alignment: int) -> list[str]:
    if alignment < VECTOR_ALIGNMENT:
        return [f"needs cache rows aligned to {VECTOR_ALIGNMENT} bytes, got {alignment}"]
    return []


def tiling_objections(dtype: torch.dtype, layout: Layout, alignment: int, dim: int, value_dim: int) -> list[str]:
    """Why a tiled kernel cannot attend to such a cache."""
    reasons = alignment_objections(alignment)
    if dtype.itemsize != 2:
        reasons.append(f"needs a bf16 or fp16 query, got {dtype}")
    elif layout.scales is None and layout.values.dtype != dtype:
        reasons.append(f"needs a quantised cache or one of q's type {dtype}, got {layout.values.dtype}")
    if dim % _WIDTH_STEP or value_dim % _WIDTH_STEP or dim > MAX_FRONT + MAX_TAIL:
        reasons.append(
            f"needs widths in multiples of {_WIDTH_STEP} up to {MAX_FRONT + MAX_TAIL}, "
            f"got keys of {dim} and values of {value_dim}"
        )
    return reasons


def slow_path_notes(combination: Combination) -> tuple[str, ...]:
    """What to change in a call that falls to a general kernel."""
    dtype, dim, reasons = combination.dtype, combination.dim, []
    for cache in filter(None, (combination.cache, combination.extra_cache)):
        layout = FORMATS[cache.format].layout(cache.dim)
        if dtype and combination.op == "sparse_attention":
            reasons += tiling_objections(dtype, layout, cache.alignment, dim, combination.value_dim)
        elif dtype and combination.op in ("indexer_logits", "indexer_topk"):
            if operand_dtype(dtype, layout, has_e4m3=True) is None:
                reasons.append(f"needs q and keys that share a type of 8 or 16 bits, got {dtype} and {cache.format}")
            if dim not in INDEX_DIMS or combination.heads > MAX_INDEX_HEADS:
                widths = " or ".join(map(str, INDEX_DIMS))
                reasons.append(
                    f"needs up to {MAX_INDEX_HEADS} heads of width {widths}, got {combination.heads} of {dim}"
                )
    return tuple(f"slow, in fp32: the tiled kernel {reason}" for reason in dict.fromkeys(reasons))
