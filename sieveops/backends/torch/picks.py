"""The steps around `topk` that keep a row's ends and pick by blocks: `force_ends`, `mark_logits`, `resolve_picks`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sieveops._data.candidates import block_positions
from sieveops._data.checks import INT32_MAX
from sieveops._data.chunks import runs
from sieveops._data.ordering import marked_columns
from sieveops._ops.force_ends import ForceEndsCall
from sieveops._ops.mark_logits import MarkLogitsCall
from sieveops._ops.resolve_picks import ResolvePicksCall
from sieveops.backends.torch import limits
from sieveops.backends.torch.indices import BYTES_PER_INDEX, RowView


def force_ends(call: ForceEndsCall) -> None:
    num_rows, width = call.scores.shape
    starts = torch.zeros((num_rows, 1), dtype=torch.int64, device=call.device)
    if call.column_starts is not None:
        starts += call.column_starts[:, None]
    ends = (starts + (INT32_MAX if call.lengths is None else call.lengths[:, None])).clamp_(0, width)
    starts, columns = starts.clamp_(min=0), torch.arange(width, device=call.device)
    for rows in runs(num_rows, limits.fitting(width * 16, call.device)):
        is_kept = (columns < starts[rows] + call.keep_first) | (columns >= ends[rows] - call.keep_last)
        is_offered = (columns >= starts[rows]) & (columns < ends[rows])
        call.copy[rows] = torch.where(is_offered, call.scores[rows].masked_fill(is_kept, torch.inf), call.copy[rows])


def _candidates(call: MarkLogitsCall | ResolvePicksCall, view: RowView) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of rows, each with the positions of its columns and which of those it sees."""
    num_rows, width = call.logits.shape
    for rows in runs(num_rows, limits.fitting(width * BYTES_PER_INDEX, call.device, call.scratch_bytes)):
        if call.within is None:
            positions = torch.arange(width, dtype=torch.int32, device=call.device).expand(rows.stop - rows.start, -1)
        else:
            positions = block_positions(call.within[rows], call.block_size)
        yield rows, positions, view.translate(rows, positions)[1]


def mark_logits(call: MarkLogitsCall) -> None:
    (num_rows, width), size = call.logits.shape, call.block_size
    view = RowView(call.batch, call.cache, num_rows)
    counts = view.lengths.clamp(max=width) if call.within is None else torch.full_like(view.lengths, width)
    call.out[0], call.out[1] = counts, -(-counts // size)
    keep_from = view.lengths - call.keep_last if call.keep_from is None else call.keep_from
    for rows, positions, seen in _candidates(call, view):
        logits, lengths = call.logits[rows], view.lengths[rows, None]
        if call.keeps:
            is_kept = (positions < call.keep_first) | (positions >= keep_from[rows, None])
            logits.masked_fill_(seen & is_kept, torch.inf)
        if call.out_blocks is not None and width:
            scores = torch.where((positions >= 0) & (positions < lengths) & (logits == logits), logits, -torch.inf)
            scores.masked_fill_((positions >= 0) & (positions == lengths - 1), torch.inf)
            scores = torch.nn.functional.pad(scores, (0, -width % min(size, width)), value=-torch.inf)
            call.out_blocks[rows] = scores.unflatten(1, (-1, min(size, width))).amax(2)


def resolve_picks(call: ResolvePicksCall) -> None:
    (num_rows, width), k = call.logits.shape, call.columns.shape[1]
    if width == 0:
        call.out.fill_(-1)
        if call.out_scores is not None:
            call.out_scores.fill_(-torch.inf)
        return
    for rows, positions, seen in _candidates(call, RowView(call.batch, call.cache, num_rows)):
        picked = call.columns[rows]
        is_short = (picked[:, -1:] < 0) & (seen.sum(1, keepdim=True, dtype=torch.int32) <= k)
        every_column, exists = marked_columns(seen, k)
        present = torch.where(is_short, exists, (picked >= 0) & (picked < width))
        columns = torch.where(is_short, every_column, picked.clamp(0, width - 1).long())
        call.out[rows] = torch.where(present, positions.gather(1, columns), -1)
        if call.out_scores is not None:
            call.out_scores[rows] = torch.where(present, call.logits[rows].gather(1, columns), -torch.inf)
