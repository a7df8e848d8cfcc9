"""The internal ops of `dcp` and `compat`."""

import torch

from sieveops._data.chunks import runs
from sieveops._data.sharding import global_positions, local_lengths
from sieveops._ops.shard_candidates import ShardCandidatesCall
from sieveops._ops.shard_lengths import ShardLengthsCall
from sieveops._ops.shift_logits import ShiftLogitsCall
from sieveops.backends.torch import limits
from sieveops.backends.torch.indices import BYTES_PER_INDEX


def shard_lengths(call: ShardLengthsCall) -> None:
    call.out.copy_(local_lengths(call, call.batch.row_lengths(call.num_rows)))


def shard_candidates(call: ShardCandidatesCall) -> None:
    rows, k = call.positions.shape
    is_short = call.batch.row_lengths(rows) <= k
    call.out[0] = global_positions(call, call.positions)
    call.out[1] = call.scores.view(torch.int32).masked_fill(is_short[:, None], 0)


def shift_logits(call: ShiftLogitsCall) -> None:
    num_rows, width = call.logits.shape
    columns = torch.arange(width, dtype=torch.int32, device=call.device)
    for rows in runs(num_rows, limits.fitting(width * BYTES_PER_INDEX, call.device)):
        logits, starts = call.logits[rows], call.starts[rows, None].clamp(0, width)
        lengths = torch.minimum(call.lengths[rows, None], width - starts)
        sources = columns - starts
        moved = logits.gather(1, sources.clamp(min=0).long())
        left = logits.masked_fill(columns < lengths, -torch.inf) if call.clean else logits
        logits.copy_(torch.where((sources >= 0) & (sources < lengths), moved, left))
