"""Searches and sorts of integers, in forms that every device runs fast.

An Ascend NPU hands `searchsorted`, and a sort of anything but floats, to a slow side processor.
"""

import torch
from torch import Tensor

from sieveops._data.checks import INT32_MAX

_MOST_PAIRS = 1 << 24  # that are compared at once
_EXACT_IN_FP32 = 1 << 24
_SMALLEST_NORMAL_BITS = 1 << 23


def searches_fast(device: torch.device) -> bool:
    return device.type != "npu"


def count_not_above(bounds: Tensor, values: Tensor) -> Tensor:
    """How many of the ascending `bounds [B]` are at most each of `values [N]`, as int64."""
    if searches_fast(values.device):
        return torch.searchsorted(bounds.contiguous(), values, right=True)
    parts = values.split(max(_MOST_PAIRS // max(len(bounds), 1), 1))
    return torch.cat([(bounds <= part[:, None]).sum(1) for part in parts])


def largest_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The largest of `values [N]` in each of `count` groups, and at least 0. `groups [N]` is int64."""
    if len(values) == 0 or count == 0:
        return values.new_zeros(count)
    if searches_fast(values.device):
        return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")
    parts = torch.arange(count, device=values.device).split(max(_MOST_PAIRS // len(values), 1))
    return torch.cat([torch.where(groups == part[:, None], values, 0).amax(1) for part in parts])


def marked_first(marks: Tensor) -> Tensor:
    """The columns of each row of `marks [T, N]`: the true ones in order, and then the others."""
    return (~marks).float().sort(dim=1, stable=True).indices


def marked_columns(marks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` true columns of each row of `marks [T, N > 0]`, and which of those exist.

    One that does not exist is still a column of `marks`.
    """
    rows, width = marks.shape
    ranks = torch.arange(1, count + 1, dtype=torch.int32, device=marks.device)
    if searches_fast(marks.device):
        columns = torch.searchsorted(marks.cumsum(1, dtype=torch.int32), ranks.repeat(rows, 1))
        return columns.clamp(max=width - 1), columns < width
    columns = marked_first(marks)[:, :count]
    if count > width:
        columns = torch.cat((columns, columns.new_zeros((rows, count - width))), 1)
    return columns, ranks <= marks.sum(1, keepdim=True, dtype=torch.int32)


def ascending_order(positions: Tensor, limit: int = INT32_MAX) -> Tensor:
    """The columns that sort each row of int32 `positions`, none over `limit`. Negative ones lead, in any order."""
    if searches_fast(positions.device):
        keys = positions.contiguous()
    elif limit <= _EXACT_IN_FP32:
        keys = positions.float()
    else:
        # As fp32's bits, each half of the range fits among the normal numbers of one sign.
        offsets = positions.clamp(min=-1) - (1 << 30)
        sizes = (offsets.abs() + _SMALLEST_NORMAL_BITS).view(torch.float32)
        keys = torch.where(offsets < 0, -sizes, sizes)
    return keys.sort(dim=1, stable=True).indices
