"""The schedules that engines make, copy and pass, and that nothing reads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sieveops.compat._shared import check_shape

_SCHEDULE_WIDTH = 8


@dataclass
class FlashMLASchedMeta:
    """Has the fields that engines touch. Nothing reads them."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule. Like the original, it ignores the arguments that older releases took."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(seqlens_k: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Zeros, for engines that copy a schedule and its split counts into buffers."""
    (requests,) = check_shape("seqlens_k", seqlens_k, "B")
    schedule = seqlens_k.new_zeros((1, _SCHEDULE_WIDTH), dtype=torch.int32)
    return schedule, schedule.new_zeros(requests + 1)
