"""The dense calls' schedules, which engines size, copy and pass, and which nothing reads."""

import torch
from torch import Tensor

from sieveops._data import checks as check

_set_num_sms = 0


def get_num_sms() -> int:
    """What `set_num_sms` was given; else the current GPU's multiprocessors, or 1 where there is none."""
    if _set_num_sms or not torch.cuda.is_available():
        return _set_num_sms or 1
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def set_num_sms(num_sms: int) -> None:
    """Sets what `get_num_sms` gives, and 0 unsets it. It does not limit the kernels."""
    global _set_num_sms
    _set_num_sms = check.integer("num_sms", num_sms, 0)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the original's shape, for engines that copy the schedule into a buffer."""
    check.tensor("context_lens", context_lens, None, check.INDICES)
    return context_lens.new_zeros((check.integer("num_sms", num_sms, 0) + 1, 2), dtype=torch.int32)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An empty schedule for `fp8_fp4_mqa_logits`."""
    check.tensor("cu_seq_len_k_start", cu_seq_len_k_start, "T", check.INDICES)
    return cu_seq_len_k_start.new_empty(0, dtype=torch.int32)
