"""The logits of chosen blocks of keys. All that a row sees is scored, and the blocks' columns are then picked out.

Unlike a schedule, the metadata here is read: it is int32 `[T, 2 + blocks + pages]`, and holds each row's first key,
its length, its blocks and its block table.
"""

import torch
from torch import Tensor

import sieveops as so
from sieveops._data import checks as check
from sieveops._data.chunks import row_chunks
from sieveops.compat._shared import check_shape
from sieveops.compat.deep_gemm._operands import Query, packed_keys, paged_keys, plain_query, split_query

_SCRATCH_BYTES = 256 << 20
_BYTES_PER_COLUMN = 24  # the temporaries behind one cell of the result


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
    return torch.column_stack((starts, ends - starts, sparse_kv_block_indices)).int()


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
    starts = torch.zeros_like(context_lens)
    return torch.column_stack((starts, context_lens, sparse_kv_block_indices, block_table)).int()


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

    Column `j * b + o` scores key `block[j] * b + o`, moved up by the row's `start % b` with `use_unaligned_ks`.
    """
    values, scales = split_query(q)
    rows, _, width = check_shape("q", values, "T", "H", "D")
    cache, size = packed_keys(kv, width), check.integer("sparse_block_kv", sparse_block_kv, 1)
    starts, lengths, blocks, _ = _unpack(metadata, rows, num_max_sparse_blocks, is_paged=False)
    batch = so.Batch(lengths, starts=starts, max_length=kv[0].shape[0])
    origins = starts - starts % size if use_unaligned_ks else starts
    return _score_blocks(*plain_query(values, scales, weights), cache, batch, blocks, size, origins)


def fp8_fp4_paged_sparse_mqa_logits(
    q: Query, kv_cache: Tensor, weights: Tensor, metadata: Tensor, num_max_sparse_blocks: int, sparse_block_kv: int
) -> Tensor:
    """As `fp8_fp4_sparse_mqa_logits`, for q `[T, 1, H, D]` and a paged cache. Blocks count a row's own positions."""
    values, scales = split_query(q)
    rows, *_ = check_shape("q", values, "T", 1, "H", "D")
    cache, size = paged_keys(kv_cache, values, scales), check.integer("sparse_block_kv", sparse_block_kv, 1)
    starts, lengths, blocks, table = _unpack(metadata, rows, num_max_sparse_blocks, is_paged=True)
    return _score_blocks(*plain_query(values, scales, weights), cache, so.Batch(lengths, table), blocks, size, starts)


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
    q: Tensor, weights: Tensor, cache: so.PagedCache, batch: so.Batch, blocks: Tensor, size: int, origins: Tensor
) -> Tensor:
    """Position 0 of row t is `origins[t]` keys into block 0."""
    num_rows, width, columns = q.shape[0], batch.width(cache), blocks.shape[1] * size
    check_shape("weights", weights, *q.shape[:2])
    if not width:
        return q.new_full((num_rows, columns), -torch.inf, dtype=torch.bfloat16)
    out, offsets = q.new_empty((num_rows, columns), dtype=torch.bfloat16), torch.arange(size, device=q.device)
    for rows, part in row_chunks(batch, num_rows, _SCRATCH_BYTES // (2 * width + _BYTES_PER_COLUMN * columns)):
        logits = so.indexer_logits(q[rows], weights[rows], cache, part, out_dtype=torch.bfloat16, clean=False)
        positions = ((blocks[rows].long() * size - origins[rows, None])[..., None] + offsets).flatten(1)
        is_seen = (positions >= 0) & (positions < part.lengths.clamp(max=width)[:, None])
        out[rows] = torch.where(is_seen, logits.gather(1, positions.clamp_(0, width - 1)), -torch.inf)
    return out
