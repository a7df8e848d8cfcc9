"""Which calls the tiled kernels take. Selection asks, so this imports no Triton."""

from collections.abc import Iterable, Iterator

import torch

from sieveops._data.elements import Elements
from sieveops._data.formats import FORMATS
from sieveops._data.layout import Layout
from sieveops.backends.triton.lib.chips import chip_for
from sieveops.dispatch import CacheTraits, Combination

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
    """What to change in a call that takes a slower path."""
    dtype, cache = combination.dtype, combination.cache
    if dtype and combination.op == "sparse_attention":
        return _in_fp32(_attention_objections(combination, dtype))
    if dtype and cache and combination.op in ("indexer_logits", "indexer_topk"):
        return tuple(_indexer_notes(combination, dtype, cache))
    return ()


def _in_fp32(reasons: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"slow, in fp32: the tiled kernel {reason}" for reason in dict.fromkeys(reasons))


def _attention_objections(combination: Combination, dtype: torch.dtype) -> Iterator[str]:
    for cache in filter(None, (combination.cache, combination.extra_cache)):
        layout = FORMATS[cache.format].layout(cache.dim)
        yield from tiling_objections(dtype, layout, cache.alignment, combination.dim, combination.value_dim)


def _indexer_notes(combination: Combination, dtype: torch.dtype, cache: CacheTraits) -> Iterator[str]:
    heads, dim = combination.heads, combination.dim
    layout, given, reasons = FORMATS[cache.format].layout(cache.dim), f"got {dtype} and {cache.format}", []
    operand = operand_dtype(dtype, layout, has_e4m3=True)
    if operand is None:
        reasons.append(f"needs q and keys that share a type of 8 or 16 bits, {given}")
    if dim not in INDEX_DIMS or heads > MAX_INDEX_HEADS:
        widths = " or ".join(map(str, INDEX_DIMS))
        reasons.append(f"needs up to {MAX_INDEX_HEADS} heads of width {widths}, got {heads} of {dim}")
    yield from _in_fp32(reasons)
    widens_keys = operand is not None and operand.itemsize > 1 and layout.scales is not None
    if widens_keys and not reasons and chip_for(combination.hardware.name).has_e4m3:
        yield f"slower, in 16 bits: use q from quantize_query and keys of its type with one scale each, {given}"
    if combination.outgrows_workspace:
        yield "slower, in runs of rows that fit the workspace: pass a tight max_length, or more max_workspace_bytes"
