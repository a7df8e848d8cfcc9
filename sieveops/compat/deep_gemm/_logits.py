"""The logits of all that each row sees, over packed or paged keys."""

from collections.abc import Callable
from functools import wraps
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops._data import checks as check
from sieveops._ops.shift_logits import shift_logits
from sieveops.compat._shared import check_shape
from sieveops.compat.deep_gemm._operands import Query, packed_keys, paged_keys, plain_query, split_query

_ROW_ALIGNMENT = 1024  # bytes; the top-k kernels that follow DeepGEMM rely on its aligned rows

_Logits = Callable[..., Tensor]


def _in_any_order(shared: int, *, is_packed: bool) -> Callable[[_Logits], _Logits]:
    """Lets a function take the arguments after the first `shared` as any release orders them.

    2.8 dropped `clean_logits`, and SGLang's build of it `logits_dtype` too. Types tell the rest apart.
    """

    def decorate(function: _Logits) -> _Logits:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Tensor:
            args, rest = args[:shared], args[shared:]
            dtypes = [each for each in rest if isinstance(each, torch.dtype)]
            numbers = [each for each in rest if isinstance(each, Integral | torch.SymInt)]
            schedules = [each for each in rest if each is None or isinstance(each, Tensor)]
            is_width = len(numbers) == 1 and not isinstance(numbers[0], bool) and "max_seqlen_k" not in kwargs
            if is_packed and is_width:
                return function(*args, False, *numbers, **_with_dtype(args, dtypes, kwargs))
            if len(dtypes) + len(numbers) + len(schedules) < len(rest) or len(numbers) > 1 + is_packed:
                return function(*args, *rest, **kwargs)  # in no release's order, so the checks are to name the fault
            return function(*args, *numbers, **_with_dtype(args, dtypes, kwargs))

        return call

    return decorate


def _with_dtype(args: tuple[Any, ...], dtypes: list[torch.dtype], kwargs: dict[str, Any]) -> dict[str, Any]:
    if dtypes:
        return dict(**kwargs, logits_dtype=dtypes[0])
    q: Any = args[0] if args else kwargs.get("q")
    weights = args[2] if len(args) > 2 else kwargs.get("weights")
    # SGLang's build takes the logits' type from the weights.
    if split_query(q)[1] is not None and isinstance(weights, Tensor) and weights.dtype == torch.bfloat16:
        return {"logits_dtype": torch.bfloat16, **kwargs}
    return kwargs


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor | None = None,
    cu_seq_len_k_end: Tensor | None = None,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    *,
    ks: Tensor | None = None,
    ke: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_mqa_logits` in fp32. `ks` and `ke` are the names that SGLang's build gives the two bounds."""
    starts: Any = ks if cu_seq_len_k_start is None else cu_seq_len_k_start
    ends: Any = ke if cu_seq_len_k_end is None else cu_seq_len_k_end
    return fp8_fp4_mqa_logits(q, kv, weights, starts, ends, bool(clean_logits), max_seqlen_k)


@_in_any_order(5, is_packed=True)
def fp8_fp4_mqa_logits(
    q: Query,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Any = None,
) -> Tensor:
    """Scores packed keys. Row t sees the keys from `cu_seq_len_k_start[t]` up to `cu_seq_len_k_end[t]`.

    Args:
        q: fp8 `[T, H, D]`, alone or as `(q, None)`; or with int32 `[T, H]`, four ue8m0 scales a head.
            With scales it may be packed FP4, as int8 or uint8 `[T, H, 64]`.
        kv: keys `[S, D]` like q's values, and their scales `[S]`: fp32, or four ue8m0 in an int32.
        clean_logits: whether the cells that a row does not see are -inf, or unspecified.
        max_seqlen_k: with 0 the result is `[T, S]` and a column is a key's index. Otherwise it is this wide, and
            columns count from the row's start.
    """
    values, scales = split_query(q)
    rows, _, width = check_shape("q", values, "T", "H", "D")
    values, weights = plain_query(values, scales, weights)
    cache, num_keys = packed_keys(kv, width), kv[0].shape[0]
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    check.shaped("cu_seq_len_k_start", starts, (rows,), check.INDICES, values.device)
    check.shaped("cu_seq_len_k_end", ends, (rows,), check.INDICES, values.device)

    if check.integer("max_seqlen_k", max_seqlen_k, 0):
        if cache.num_slots > num_keys:  # its last page is padded
            ends = ends.clamp(max=num_keys)
        batch = so.Batch(ends - starts, starts=starts, max_length=max_seqlen_k)
        return _score(values, weights, cache, batch, clean_logits, logits_dtype)
    # Scoring from key 0 would spend time on the keys of every earlier request.
    starts, ends = (bound.clamp(0, num_keys).int() for bound in (starts, ends))
    batch = so.Batch(ends - starts, starts=starts, max_length=num_keys)
    logits = _score(values, weights, cache, batch, clean_logits, logits_dtype)
    shift_logits(logits, starts, batch.lengths, bool(clean_logits))
    return logits


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_paged_mqa_logits` in fp32."""
    return fp8_fp4_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits
    )


@_in_any_order(7, is_packed=False)
def fp8_fp4_paged_mqa_logits(
    q: Query,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """Scores paged keys, as `[B * n, max_context_len]`.

    Args:
        q: fp8 `[B, n, H, D]`, alone or as `(q, None)`; or with int32 `[B, n, H]`, four ue8m0 scales a head.
            With scales it may be packed FP4, as int8 or uint8 `[B, n, H, 64]`.
        kv_cache: `[pages, page_size, 1, D + 4]`: "fp8_index", or "fp8_index_ue8m0" or "fp4_index" if q has scales.
        weights: `[B * n, H]`.
        context_lens: `[B, n]`, each row's length; or `[B]`, where row j of n sees `context_lens[b] - n + j + 1`.
        indices: the original's hint at which rows share a request. It changes no result.
    """
    values, scales = split_query(q)
    requests, rows_each, _, _ = check_shape("q", values, "B", "n", "H", "D")
    cache = paged_keys(kv_cache, values, scales)
    check_shape("block_table", block_table, requests, "pages")
    width = check.integer("max_context_len", max_context_len, 0)
    if len(check.tensor("context_lens", context_lens, None, check.INDICES)) == 1:
        check_shape("context_lens", context_lens, requests)
        batch = so.Batch.causal(context_lens, block_table, max_length=width)
    else:
        check_shape("context_lens", context_lens, requests, rows_each)
        batch = so.Batch(context_lens.flatten(), block_table, max_length=width)
    return _score(*plain_query(values, scales, weights), cache, batch, clean_logits, logits_dtype)


def _score(
    q: Tensor, weights: Tensor, cache: so.PagedCache, batch: so.Batch, clean: bool, dtype: torch.dtype
) -> Tensor:
    check.dtype("logits_dtype", dtype, check.FLOATS)
    width, step = batch.width(cache), _ROW_ALIGNMENT // dtype.itemsize
    out = q.new_empty((q.shape[0], (width + step - 1) // step * step), dtype=dtype)[:, :width]
    return so.indexer_logits(q, weights, cache, batch, out_dtype=dtype, clean=bool(clean), out=out)
