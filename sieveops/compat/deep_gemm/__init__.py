"""DeepGEMM's indexer calls, with its arguments, shapes and conventions, on any chip.

Any head count, page size and number of rows a request will do. The dense calls' schedules are accepted and never read,
so they cannot go stale. Results come from `sieveops.indexer_logits`, and follow the backend overrides.
"""

from typing import NoReturn

from sieveops.compat._shared import not_covered
from sieveops.compat.deep_gemm._logits import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
)
from sieveops.compat.deep_gemm._schedules import (
    get_mqa_logits_metadata,
    get_num_sms,
    get_paged_mqa_logits_metadata,
    set_num_sms,
)
from sieveops.compat.deep_gemm._sparse_logits import (
    fp8_fp4_paged_sparse_mqa_logits,
    fp8_fp4_sparse_mqa_logits,
    get_paged_sparse_mqa_logits_metadata,
    get_sparse_mqa_logits_metadata,
)

# SGLang's build keeps the argument order from before 2.8 under these names.
fp8_fp4_mqa_logits_legacy = fp8_fp4_mqa_logits
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_fp4_paged_sparse_mqa_logits",
    "fp8_fp4_sparse_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_mqa_logits_metadata_legacy",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "get_paged_sparse_mqa_logits_metadata",
    "get_sparse_mqa_logits_metadata",
    "set_num_sms",
]


def __getattr__(name: str) -> NoReturn:
    raise not_covered(__name__, name, __all__)
