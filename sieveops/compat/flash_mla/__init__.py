"""FlashMLA's sparse calls, with its arguments, shapes and conventions, on any chip.

Any head count, number of indices and page size will do, and an index outside the cache is ignored. Schedules are
accepted and never read. Results come from `sieveops.sparse_attention`, and follow the backend overrides.
"""

from typing import NoReturn

from sieveops.compat._shared import not_covered
from sieveops.compat.flash_mla import flash_mla_interface, fused_norm_rope_attn_rope_cast
from sieveops.compat.flash_mla.flash_mla_interface import (
    FlashMLASchedMeta,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_mla_sparse_fwd,
    flash_mla_sparse_fwd_small_heads,
    flash_mla_with_kvcache,
    get_mla_decoding_metadata,
    get_mla_metadata,
)

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_interface",
    "flash_mla_sparse_fwd",
    "flash_mla_sparse_fwd_small_heads",
    "flash_mla_with_kvcache",
    "fused_norm_rope_attn_rope_cast",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "has_legacy",
]


def has_legacy() -> bool:
    """Whether `use_legacy=True` and the formats of V3.2 and V4 are served, as SGLang's build tells it."""
    return True


def __getattr__(name: str) -> NoReturn:
    # SGLang packs tokens into heads if it finds `sparse_decode_num_sm_parts`, so that name must stay absent.
    raise not_covered(__name__, name, __all__)
