"""The module from which engines import FlashMLA's calls."""

from sieveops.compat._shared import refusing
from sieveops.compat.flash_mla._attention import (
    flash_mla_sparse_fwd,
    flash_mla_sparse_fwd_small_heads,
    flash_mla_with_kvcache,
)
from sieveops.compat.flash_mla._schedules import FlashMLASchedMeta, get_mla_decoding_metadata, get_mla_metadata

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_sparse_fwd_small_heads",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

flash_attn_varlen_func = refusing("flash_attn_varlen_func", "dense attention")
flash_attn_varlen_kvpacked_func = refusing("flash_attn_varlen_kvpacked_func", "dense attention")
flash_attn_varlen_qkvpacked_func = refusing("flash_attn_varlen_qkvpacked_func", "dense attention")
