"""A typical decode call of each op, on tensors that hold no memory, for asking about any chip."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sieveops import ops
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.formats import FORMATS
from sieveops._models import MODELS
from sieveops._ops.explain import explain_on
from sieveops._preferred import preferred_on
from sieveops.dispatch import Explanation, Hardware

_MODEL = MODELS["deepseek-v3.2"]
_INDEX_OPS = ("quantize_query", "indexer_logits", "indexer_topk")
_CONTEXT = 32768
_PARTS = 8


@dataclass(frozen=True)
class Shape:
    """What is left None follows DeepSeek V3.2 and the chip's preferred formats."""

    format: str | None = None
    heads: int | None = None
    dim: int | None = None
    page_size: int = 64
    k: int = _MODEL.k
    rows: int = 8


def explain_sample(op: str, hardware: Hardware, shape: Shape, backend: str | None = None) -> Explanation:
    args, kwargs = _arguments(op, hardware, shape)
    return explain_on(hardware, getattr(ops, op), args, {**kwargs, "backend": backend})


def _empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _arguments(op: str, hardware: Hardware, shape: Shape) -> tuple[tuple[Any, ...], dict[str, Any]]:
    preferred, is_index, rows, k = preferred_on(hardware.name), op in _INDEX_OPS, shape.rows, shape.k
    heads = shape.heads or (_MODEL.index_heads if is_index else _MODEL.heads)
    match op:
        case "topk":
            return (_empty(rows, _CONTEXT, dtype=torch.float32), k), {"lengths": _empty(rows)}
        case "merge_topk":
            return (_empty(_PARTS, rows, k), _empty(_PARTS, rows, k, dtype=torch.float32), k), {}
        case "merge_partials":
            outs = _empty(_PARTS, rows, heads, shape.dim or _MODEL.latent_dim, dtype=torch.bfloat16)
            return (outs, _empty(_PARTS, rows, heads, dtype=torch.float32)), {}
        case "window_indices":
            return (_empty(rows), k), {}
        case "localize":
            return (_empty(rows, k), 0, _PARTS, 1), {}

    format = shape.format or (preferred.index if is_index else preferred.kv)
    dims = FORMATS[format].dims or (_MODEL.index_dim if is_index else _MODEL.dim,)
    dim = shape.dim or dims[0]
    is_rope_free = bool(FORMATS[format].dims) and dim in FORMATS[format].layout(dims[0]).widths
    pages = -(-_CONTEXT // shape.page_size)
    cache = PagedCache.zeros(format, pages, shape.page_size, dim=dims[0] if is_rope_free else dim, device="meta")
    batch, stored = Batch.causal(_empty(rows), _empty(rows, pages)), cache.layout.values.dtype
    wide = stored if stored.itemsize > 1 else torch.bfloat16
    weights = _empty(rows, heads, dtype=torch.float32)
    match op:
        case "store":
            return (cache, _empty(rows, dim, dtype=wide), _empty(rows)), {}
        case "gather":
            return (cache, _empty(rows)), {}
        case "to_slots":
            return (_empty(rows, k), batch, cache), {}
        case "quantize_query":
            dtype = stored if stored.itemsize == 1 else preferred.query_dtype
            return (_empty(rows, heads, dim, dtype=wide), weights), {"dtype": dtype}
        case "sparse_attention":
            return (_empty(rows, heads, dim, dtype=wide), cache, _empty(rows, k), dim**-0.5), {"batch": batch}
    scoring = (_empty(rows, heads, dim, dtype=stored), weights, cache, batch)
    return ((*scoring, k) if op == "indexer_topk" else scoring), {}
