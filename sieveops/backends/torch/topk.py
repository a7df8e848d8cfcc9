"""`topk` and `merge_topk`: find each row's k-th score, then take what beats it and the first of its ties."""

import torch
from torch import Tensor

from sieveops._data.checks import INT32_MAX
from sieveops._data.chunks import runs
from sieveops._data.ordering import ascending_order, marked_columns
from sieveops.backends.torch import limits
from sieveops.backends.torch.indices import BYTES_PER_INDEX
from sieveops.dispatch import MergeTopkCall, TopkCall

_BYTES_PER_SCORE = 32


def best_columns(scores: Tensor, offered: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best k offered columns of `scores [T, N > 0]` in ascending order, which exist, and their fp32 scores."""
    scores = scores.float()
    chosen = offered & (scores > -torch.inf)
    if k < scores.shape[1]:
        # Ascend's topk can fault on -inf, hence the finite filler.
        best = torch.where(chosen, scores, torch.finfo(torch.float32).min).topk(k, sorted=False).values
        threshold = best.amin(1, keepdim=True)
        tied = chosen & (scores == threshold)
        room = k - (best > threshold).sum(1, keepdim=True, dtype=torch.int32)
        chosen = (chosen & (scores > threshold)) | (tied & (tied.cumsum(1, dtype=torch.int32) <= room))
    columns, present = marked_columns(chosen, k)
    return columns, present, torch.where(present, scores.gather(1, columns), -torch.inf)


def _pick_nothing(call: TopkCall | MergeTopkCall) -> None:
    call.out.fill_(-1)
    if call.out_scores is not None:
        call.out_scores.fill_(-torch.inf)


def topk(call: TopkCall) -> None:
    (num_rows, width), device = call.scores.shape, call.scores.device
    starts = torch.zeros((num_rows, 1), dtype=torch.int64, device=device)
    if call.column_starts is not None:
        starts += call.column_starts[:, None]
    ends = (starts + (INT32_MAX if call.lengths is None else call.lengths[:, None])).clamp_(0, width)
    if limits.is_host(device):
        width = int(ends.max())
    if width == 0:
        return _pick_nothing(call)
    every_column = torch.arange(width, device=device)
    row_bytes = width * _BYTES_PER_SCORE + call.k * BYTES_PER_INDEX
    for rows in runs(num_rows, limits.fitting(row_bytes, device, call.scratch_bytes)):
        offered = (every_column >= starts[rows]) & (every_column < ends[rows])
        columns, present, scores = best_columns(call.scores[rows, :width], offered, call.k)
        call.out[rows] = torch.where(present, columns - starts[rows], -1)
        if call.out_scores is not None:
            call.out_scores[rows] = scores


def merge_topk(call: MergeTopkCall) -> None:
    parts, num_rows, each = call.positions.shape
    if parts * each == 0:
        return _pick_nothing(call)
    for rows in runs(num_rows, limits.fitting((parts * each + call.k) * BYTES_PER_INDEX, call.out.device)):
        positions, candidates = (each[:, rows].transpose(0, 1).flatten(1) for each in (call.positions, call.scores))
        order = ascending_order(positions)
        positions, candidates = positions.gather(1, order), candidates.gather(1, order)
        columns, present, scores = best_columns(candidates, positions >= 0, call.k)
        call.out[rows] = torch.where(present, positions.gather(1, columns), -1)
        call.out_scores[rows] = scores
