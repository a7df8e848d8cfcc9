"""The logits of chosen blocks of keys.

Unlike a schedule, the metadata here is read: it is int32 `[T, 2 + blocks + pages]`, and holds each row's first key,
its length, its blocks as counted from that key, and its block table.
"""

import torch
from torch import Tensor

import sieveops as so
from sieveops._data import checks as check
from sieveops._data.chunks import row_chunks
from sieveops._data.tensors import as_int32
from sieveops._ops.block_logits import block_logits
from sieveops.compat._shared import check_shape
from sieveops.compat.deep_gemm._operands import Query, packed_keys, paged_keys, plain_query, split_query

_MOST_CELLS = 64 << 20  # held in fp32 at once


def get_sparse_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    num_kv_tokens: int,
    sparse_kv_block_indices: Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Tensor:
    """What `fp8_fp4_sparse_mqa_logits` needs of the rows' bounds `[T]` and blocks `[T, N]`."""
    rows, _ = check.tensor("sparse_kv_block_indices", sparse_kv_block_indices, "TN", check.INDICES)
    device, num_keys = sparse_kv_block_indices.device, check.integer("num_kv_tokens", num_kv_tokens, 0)
    check.shaped("cu_seq_len_k_start", cu_seq_len_k_start, (rows,), check.INDICES, device)
    check.shaped("cu_seq_len_k_end", cu_seq_len_k_end, (rows,), check.INDICES, device)
    starts, ends = cu_seq_len_k_start.clamp(0, num_keys), cu_seq_len_k_end.clamp(0, num_keys)
    blocks = sparse_kv_block_indices.clamp(min=-1) - starts[:, None] // check.integer(
        "sparse_block_kv", sparse_block_kv, 1
    )
    return _pack(starts, ends - starts, blocks)


def get_paged_sparse_mqa_logits_metadata(
    context_lens: Tensor,
    block_table: Tensor,
    indices: Tensor | None,
    page_kv: int,
    sparse_kv_block_indices: Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
) -> Tensor:
    """What `fp8_fp4_paged_sparse_mqa_logits` needs of the rows' lengths `[T]`, tables `[T, pages]` and blocks."""
    rows, _ = check.tensor("sparse_kv_block_indices", sparse_kv_block_indices, "TN", check.INDICES)
    device = sparse_kv_block_indices.device
    check.shaped("context_lens", context_lens, (rows,), check.INDICES, device)
    check.tensor("block_table", block_table, None, check.INDICES, device)
    check_shape("block_table", block_table, rows, "pages")
    return _pack(torch.zeros_like(context_lens), context_lens, sparse_kv_block_indices, block_table)


def fp8_fp4_sparse_mqa_logits(
    q: Query,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    metadata: Tensor,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Tensor:
    """bf16 `[T, N * b]` for N blocks of b packed keys. A key that its row does not see gets -inf.

    Column `j * b + o` scores key `block[j] * b + start % b + o`. Any start will do, whatever `use_unaligned_ks` says.
    """
    values, scales = split_query(q)
    rows, _, width = check_shape("q", values, "T", "H", "D")
    starts, lengths, blocks, _ = _unpack(metadata, rows, num_max_sparse_blocks, is_paged=False)
    cache, batch = packed_keys(kv, width), so.Batch(lengths, starts=starts)
    return _score_blocks(*plain_query(values, scales, weights), cache, batch, blocks, sparse_block_kv)


def fp8_fp4_paged_sparse_mqa_logits(
    q: Query, kv_cache: Tensor, weights: Tensor, metadata: Tensor, num_max_sparse_blocks: int, sparse_block_kv: int
) -> Tensor:
    """As `fp8_fp4_sparse_mqa_logits`, for q `[T, 1, H, D]` and a paged cache. Blocks count a row's own positions."""
    values, scales = split_query(q)
    rows, *_ = check_shape("q", values, "T", 1, "H", "D")
    _, lengths, blocks, table = _unpack(metadata, rows, num_max_sparse_blocks, is_paged=True)
    cache, batch = paged_keys(kv_cache, values, scales), so.Batch(lengths, table)
    return _score_blocks(*plain_query(values, scales, weights), cache, batch, blocks, sparse_block_kv)


def _pack(*columns: Tensor) -> Tensor:
    return as_int32(torch.column_stack(columns))


def _unpack(metadata: Tensor, rows: int, num_blocks: int, *, is_paged: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    end = 2 + check.integer("num_max_sparse_blocks", num_blocks, 0)
    shape = check.tensor("metadata", metadata, None, (torch.int32,))
    if len(shape) != 2 or shape[0] != rows or (shape[1] <= end if is_paged else shape[1] != end):
        maker = f"get_{'paged_' if is_paged else ''}sparse_mqa_logits_metadata"
        raise ValueError(
            f"metadata must come from this module's {maker} for {rows} rows of {num_blocks} blocks, "
            f"got shape {list(shape)}"
        )
    return metadata[:, 0], metadata[:, 1], metadata[:, 2:end], metadata[:, end:]


def _score_blocks(
    q: Tensor, weights: Tensor, cache: so.PagedCache, batch: so.Batch, blocks: Tensor, size: int
) -> Tensor:
    num_rows, columns = q.shape[0], blocks.shape[1] * check.integer("sparse_block_kv", size, 1)
    check_shape("weights", weights, *q.shape[:2])
    out = q.new_empty((num_rows, columns), dtype=torch.bfloat16)
    for rows, part in row_chunks(batch, num_rows, _MOST_CELLS // max(columns, 1)):
        out[rows] = block_logits(q[rows], weights[rows], cache, part, blocks[rows], size)
    return out
