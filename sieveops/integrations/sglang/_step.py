"""SGLang's metadata and caches as the ops take them. Nothing is copied, so a captured graph follows both."""

from typing import Any

import torch
from torch import Tensor

import sieveops as so


def batch_of(metadata: Any) -> so.Batch:
    """The rows of a `DSAMetadata`, which are the leading rows of the step's queries. Any others are padding."""
    lengths, table = metadata.dsa_seqlens_expanded, metadata.real_page_table
    if metadata.token_to_batch_idx is not None:  # prefill, alone or mixed with decode
        return so.Batch(lengths, table, cu_seqlens_q=metadata.cu_seqlens_q)
    # In speculative steps SGLang repeats a request's table for each draft. Rows that share one share its keys' loads.
    rows, repeats = lengths.shape[0], table.shape[0] // max(metadata.cache_seqlens_int32.shape[0], 1)
    return so.Batch(lengths, table[: rows : repeats if repeats and rows % repeats == 0 else 1])


def index_cache(pool: Any, layer_id: int) -> so.PagedCache:
    pages = pool.get_index_k_with_scale_buffer(layer_id=layer_id)
    return so.PagedCache.wrap("fp8_index", pages, page_size=pool.index_page_size)


def latent_cache(pool: Any, layer_id: int) -> so.PagedCache:
    rows: Tensor = pool.layer_router.read(layer_id).key()
    format = "bf16" if rows.dtype == torch.bfloat16 else "fp8_ds_mla"
    return so.PagedCache.wrap(format, rows, page_size=pool.page_size)
