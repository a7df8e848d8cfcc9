"""DeepGEMM's indexer calls, with its arguments, shapes and conventions, on any chip.

Any head count, page size and number of rows a request will do. Schedules are accepted and never read, so they cannot
go stale. Results come from `sieveops.indexer_logits`, and follow the backend overrides.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

import sieveops as so
from sieveops._data import checks as check
from sieveops._ops.shift_logits import shift_logits
from sieveops.compat._shared import check_shape, not_covered

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_Query = Tensor | tuple[Tensor, Tensor | None]
_ROW_ALIGNMENT = 1024  # bytes; the top-k kernels that follow DeepGEMM rely on its aligned rows
_SCALE_BYTES = 4


def get_num_sms() -> int:
    """The current GPU's multiprocessors, or 1 where there is none."""
    if not torch.cuda.is_available():
        return 1
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the original's shape, for engines that copy the schedule into a buffer."""
    check.tensor("context_lens", context_lens, None, check.INDICES)
    return context_lens.new_zeros((check.integer("num_sms", num_sms, 0) + 1, 2), dtype=torch.int32)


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


def fp8_fp4_mqa_logits(
    q: _Query,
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
        q: fp8 `[T, H, D]`, alone or as `(q, None)`.
        kv: fp8 keys `[S, D]` and their fp32 scales `[S]`.
        clean_logits: whether the cells that a row does not see are -inf, or unspecified.
        max_seqlen_k: with 0 the result is `[T, S]` and a column is a key's index. Otherwise it is this wide, and
            columns count from the row's start.
    """
    if type(clean_logits) is int and clean_logits > 1:  # DeepGEMM 2.8 has max_seqlen_k in this place
        clean_logits, max_seqlen_k = False, clean_logits
    values = _fp8_query(q)
    rows, _, dim = check_shape("q", values, "T", "H", "D")
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv must be a pair (keys, scales), got {type(kv).__name__}")
    num_keys, _ = check_shape("kv[0]", kv[0], "S", dim)
    check.tensor("kv[1]", kv[1], None, (torch.float32,))
    cache = so.PagedCache.wrap("fp8_index_split", *kv)
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    check.shaped("cu_seq_len_k_start", starts, (rows,), check.INDICES, values.device)
    check.shaped("cu_seq_len_k_end", ends, (rows,), check.INDICES, values.device)

    if check.integer("max_seqlen_k", max_seqlen_k, 0):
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


def fp8_fp4_paged_mqa_logits(
    q: _Query,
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
        q: fp8 `[B, n, H, D]`, alone or as `(q, None)`.
        kv_cache: `[pages, page_size, 1, D + 4]` in the "fp8_index" format.
        weights: `[B * n, H]`.
        context_lens: `[B, n]`, each row's length; or `[B]`, where row j of n sees `context_lens[b] - n + j + 1`.
        indices: the original's hint at which rows share a request. It changes no result.
    """
    if isinstance(clean_logits, Tensor):  # DeepGEMM 2.8 has indices in this place
        clean_logits = False
    values = _fp8_query(q)
    requests, rows_each, _, dim = check_shape("q", values, "B", "n", "H", "D")
    check_shape("kv_cache", kv_cache, "pages", "page_size", 1, dim + _SCALE_BYTES)
    check_shape("block_table", block_table, requests, "pages")
    width = check.integer("max_context_len", max_context_len, 0)
    if len(check.tensor("context_lens", context_lens, None, check.INDICES)) == 1:
        check_shape("context_lens", context_lens, requests)
        batch = so.Batch.causal(context_lens, block_table, max_length=width)
    else:
        check_shape("context_lens", context_lens, requests, rows_each)
        batch = so.Batch(context_lens.flatten(), block_table, max_length=width)
    cache = so.PagedCache.wrap("fp8_index", kv_cache)
    return _score(values.flatten(0, 1), weights, cache, batch, clean_logits, logits_dtype)


def _fp8_query(q: _Query) -> Tensor:
    if not isinstance(q, tuple | list):
        return q
    if len(q) != 2:
        raise TypeError(f"q must be a tensor or a pair (values, None), got {len(q)} items")
    if q[1] is not None:
        raise NotImplementedError(
            "sieveops does not cover FP4 or MXFP8 queries, which come with block scales: "
            "pass fp8 values as (q, None), with their scales folded into the weights"
        )
    return q[0]


def _score(
    q: Tensor, weights: Tensor, cache: so.PagedCache, batch: so.Batch, clean: bool, dtype: torch.dtype
) -> Tensor:
    check.dtype("logits_dtype", dtype, check.FLOATS)
    width, step = batch.width(cache), _ROW_ALIGNMENT // dtype.itemsize
    out = q.new_empty((q.shape[0], (width + step - 1) // step * step), dtype=dtype)[:, :width]
    return so.indexer_logits(q, weights, cache, batch, out_dtype=dtype, clean=bool(clean), out=out)


def __getattr__(name: str) -> NoReturn:
    raise not_covered(__name__, name, __all__)
