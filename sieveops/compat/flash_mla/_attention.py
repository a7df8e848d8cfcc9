"""Sparse decode and prefill."""

import math
from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops._data import checks as check
from sieveops.compat._shared import check_shape

_PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_NAMED_FORMATS = {
    "V32": "fp8_ds_mla",
    "V32_NO_ROPE": "fp8_ds_mla_nope",
    "V4": "fp8_ds_v4",
    "V41": "fp8_ds_v41",
    "V41_FP4": "fp4_ds_v41",
}
_FORMATS_BY_BYTES = {656: "fp8_ds_mla", 584: "fp8_ds_v4", 528: "fp8_ds_v41", 288: "fp4_ds_v41"}
_AMBIGUOUS_BYTES, _NVFP4_BYTES = 528, 352


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    *,
    out: Tensor | None = None,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """Sparse attention over a paged cache. As in the original, `block_table` and `cache_seqlens` are not read.

    Args:
        q: `[B, n, H, d]`.
        k_cache: `[pages, page_size, 1, width]`: 656 bytes a token (V3.2), 584 (V4), 528 or 288 (V4.1), 528 with
            `kv_format="V32_NO_ROPE"`, or unquantised rows.
        indices: slots `[B, n, K]`.
        topk_length: `[B]`, how many of each row's indices count.
        out: receives the result, and may be strided.

    Returns:
        `out [B, n, H, head_dim_v]`, and `lse [B, H, n]` in natural log, without the sink, and +inf for an empty row.
    """
    # vLLM's build has out and enable_batch_invariant where SGLang's has enable_batch_invariant and use_legacy.
    if isinstance(enable_batch_invariant, Tensor):
        out, enable_batch_invariant, use_legacy = enable_batch_invariant, use_legacy, False
    elif enable_batch_invariant is None:
        enable_batch_invariant = use_legacy
    if heads_per_group:
        raise NotImplementedError("sieveops does not cover tokens packed into heads: heads_per_group must be 0")
    if indices is None or descale_q is not None or descale_k is not None:
        raise NotImplementedError(
            "sieveops.compat.flash_mla does not cover dense attention: pass indices, and no descale_q or descale_k. "
            "sieveops.sparse_attention with indices=None attends to all that a row sees"
        )
    if causal:
        raise ValueError("causal must be False when indices are given: they alone say what a row sees")
    requests, rows_each, heads, dim = check_shape("q", q, "B", "n", "H", "d")
    by_request, flat_out = (requests, rows_each), None
    if out is not None:
        check.output(out, (*by_request, heads, head_dim_v), q.dtype, q.device)
        if 1 in by_request or out.stride(0) == rows_each * out.stride(1):  # else flattening would copy it
            flat_out = out.flatten(0, 1)
    slots, counts = _by_row("indices", indices, "topk_length", topk_length, by_request)
    extra_cache = extra_slots = extra_counts = None
    if extra_k_cache is not None:
        extra_cache = _wrap("extra_k_cache", extra_k_cache, kv_format, use_legacy, is_extra=True)
        extra_slots, extra_counts = _by_row(
            "extra_indices_in_kvcache", extra_indices_in_kvcache, "extra_topk_length", extra_topk_length, by_request
        )
    elif extra_indices_in_kvcache is not None or extra_topk_length is not None:
        raise ValueError("extra_indices_in_kvcache and extra_topk_length need an extra_k_cache, got None")
    result, lse = so.sparse_attention(
        q.flatten(0, 1),
        _wrap("k_cache", k_cache, kv_format, use_legacy, is_extra=False),
        slots,
        dim**-0.5 if softmax_scale is None else softmax_scale,
        batch=None,
        counts=counts,
        sink=attn_sink,
        extra_cache=extra_cache,
        extra_indices=extra_slots,
        extra_counts=extra_counts,
        value_dim=head_dim_v,
        batch_invariant=enable_batch_invariant,
        return_lse=True,
        out=flat_out,
    )
    if out is None:
        out = result.unflatten(0, by_request)
    elif flat_out is None:
        out.copy_(result.unflatten(0, by_request))
    return out, _mark_empty_rows(lse).unflatten(0, by_request).transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Sparse attention over packed rows.

    Args:
        q: `[T, H, d]`.
        kv: unquantised `[S, 1, d]`.
        indices: `[T, 1, K]`.
        topk_length: `[T]`, how many of each row's indices count.
        return_log2_lse: None gives the two statistics in natural log, True in base 2, and False as None.
        out: receives the result, and may be strided.

    Returns:
        `out [T, H, d_v]`, then `max_logits` and `lse [T, H]` without the sink. An empty row has -inf and +inf.
    """
    if isinstance(use_legacy, Tensor):  # vLLM's build has out here
        out = use_legacy
    rows, _, dim = check_shape("q", q, "T", "H", "d")
    check_shape("kv", kv, "S", 1, dim)
    check.dtype("kv", kv.dtype, check.FLOATS)
    check_shape("indices", indices, rows, 1, "K")
    if topk_length is not None:
        check_shape("topk_length", topk_length, rows)
    statistics = return_log2_lse is not False
    result = so.sparse_attention(
        q,
        so.PagedCache.wrap(_PLAIN_FORMATS[kv.dtype], kv),
        indices[:, 0],
        sm_scale,
        batch=None,
        counts=topk_length,
        sink=attn_sink,
        value_dim=d_v,
        return_lse=statistics,
        return_max=statistics,
        out=out,
    )
    if not statistics:
        return result, None, None
    values, lse, max_logits = result
    if return_log2_lse:
        lse, max_logits = lse / math.log(2), max_logits / math.log(2)
    return values, max_logits, _mark_empty_rows(lse)


def flash_mla_sparse_fwd_small_heads(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    active_heads: int,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`flash_mla_sparse_fwd` of the first `active_heads` heads, as `(out [T, active_heads, 512], None, None)`."""
    heads = slice(check.integer("active_heads", active_heads, 1, check_shape("q", q, "T", "H", "d")[1]))
    sink = None if attn_sink is None else attn_sink[heads]
    return flash_mla_sparse_fwd(q[:, heads], kv, indices, sm_scale, 512, sink, topk_length, return_log2_lse=False)


def _wrap(name: str, tensor: Tensor, kv_format: str | None, use_legacy: bool, *, is_extra: bool) -> so.PagedCache:
    """Tells the format from a token's width, as the original does."""
    width = check_shape(name, tensor, "pages", "page_size", 1, "width")[3]
    if tensor.dtype in _PLAIN_FORMATS:
        return so.PagedCache.wrap(_PLAIN_FORMATS[tensor.dtype], tensor)
    if kv_format is not None and not (is_extra and width != _AMBIGUOUS_BYTES):
        if kv_format not in _NAMED_FORMATS:
            raise ValueError(f"kv_format must be one of {', '.join(_NAMED_FORMATS)}; got {kv_format!r}")
        format = _NAMED_FORMATS[kv_format]
    elif width in _FORMATS_BY_BYTES:
        format = _FORMATS_BY_BYTES[width]
    elif width == _NVFP4_BYTES:
        raise NotImplementedError(f"sieveops does not cover V3.2's FP4 cache; {name} has {width} bytes a token")
    else:
        raise ValueError(
            f"{name} must have 656 bytes a token (V3.2), 584 (V4), or 528 or 288 (V4.1), got shape {list(tensor.shape)}"
        )
    if use_legacy and format.endswith("_v41"):
        raise NotImplementedError(
            f"with use_legacy=True, FlashMLA reads {name} as V4.1's older layout, with a page's scales after all its "
            "values, and sieveops does not cover that. For V3.2's format without a rope, pass kv_format='V32_NO_ROPE'"
        )
    return so.PagedCache.wrap(format, tensor)


def _by_row(
    name: str, indices: Any, lengths_name: str, lengths: Tensor | None, by_request: tuple[int, int]
) -> tuple[Tensor, Tensor | None]:
    check_shape(name, indices, *by_request, "K")
    if lengths is not None:
        check_shape(lengths_name, lengths, by_request[0])
        lengths = lengths[:, None].expand(by_request).flatten()
    return indices.flatten(0, 1), lengths


def _mark_empty_rows(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
