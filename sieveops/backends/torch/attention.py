"""`sparse_attention`, as a running softmax over tiles of rows and keys; and `merge_partials`.

With `batch_invariant` a tile is one row by a fixed number of keys, so that every operation has the same shape in any
batch. A tile with nothing to attend to changes no bit of the result.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._data.key_source import KeySource
from sieveops.backends.torch import limits
from sieveops.backends.torch.indices import RowView
from sieveops.backends.torch.storage import BYTES_PER_ELEMENT, inside, read_rows
from sieveops.dispatch import MergePartialsCall, SparseAttentionCall

_KEYS_PER_TILE = 256


class _Keys:
    """One cache with the arguments that say which of its tokens each row attends to."""

    def __init__(self, source: KeySource, num_rows: int) -> None:
        cache, indices, counts, batch = source
        self._cache, self._indices, self._counts = cache, indices, counts
        self._view = None if batch is None else RowView(batch, cache, num_rows)

    def num_columns(self, rows: slice) -> int:
        if self._indices is not None:
            return self._indices.shape[1]
        assert self._view is not None
        return self._view.longest(rows)

    def tiles(self, rows: slice, width: int, fixed_shape: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields fp32 keys `[rows, n, width]`, and which of them are attended to; the others are zeros."""
        device = self._cache.device
        for run in runs(self.num_columns(rows), _KEYS_PER_TILE):
            columns = torch.arange(run.start, run.stop, device=device)
            indices = columns.expand(rows.stop - rows.start, -1) if self._indices is None else self._indices[rows, run]
            if self._counts is not None:
                indices = torch.where(columns < self._counts[rows, None], indices, -1)
            if fixed_shape:
                indices = torch.nn.functional.pad(indices, (0, _KEYS_PER_TILE - len(columns)), value=-1)
            if self._view is None:
                slots, seen = indices.long(), inside(indices, self._cache)
            else:
                slots, seen = self._view.translate(rows, indices)
            if not limits.is_host(device) or seen.any():
                yield read_rows(self._cache, slots, seen, width), seen


def sparse_attention(call: SparseAttentionCall) -> None:
    num_rows, heads, _ = call.q.shape
    sources = [_Keys(source, num_rows) for source in call.sources]
    keys = min(max(source.num_columns(slice(None)) for source in sources), _KEYS_PER_TILE)
    row_bytes = (keys + heads) * call.cache.dim * BYTES_PER_ELEMENT + keys * heads * 24
    for rows in runs(num_rows, 1 if call.batch_invariant else limits.fitting(row_bytes, call.q.device)):
        _attend(call, sources, rows)


def _attend(call: SparseAttentionCall, sources: list[_Keys], rows: slice) -> None:
    dtype = limits.matmul_dtype(call.q.device)
    q = call.q[rows] if call.q_rope is None else torch.cat((call.q[rows], call.q_rope[rows]), 2)
    q = q.to(dtype, copy=True, memory_format=torch.contiguous_format)
    peak = q.new_full((*q.shape[:2], 1), -torch.inf)
    total = torch.zeros_like(peak)
    weighted = q.new_zeros((*q.shape[:2], call.value_dim))
    for source in sources:
        for keys, seen in source.tiles(rows, q.shape[2], call.batch_invariant):
            keys = keys.to(dtype)
            scores = torch.bmm(q, keys.mT).mul_(call.scale).masked_fill_(~seen[:, None], -torch.inf)
            previous, peak = peak, torch.maximum(peak, scores.amax(2, keepdim=True))
            shift = zero_if_empty(peak)
            decay, probabilities = (previous - shift).exp_(), scores.sub_(shift).exp_()
            total.mul_(decay).add_(probabilities.sum(2, keepdim=True))
            weighted.mul_(decay).baddbmm_(probabilities, keys[..., : call.value_dim])
    call.out[rows], lse = finish(weighted, total, peak, call.sink)
    if call.out_lse is not None:
        call.out_lse[rows] = lse
    if call.out_max is not None:
        call.out_max[rows] = peak[..., 0]


def merge_partials(call: MergePartialsCall) -> None:
    parts, num_rows, heads, dim = call.outs.shape
    if parts == 0:
        call.out.zero_()
        call.out_lse.fill_(-torch.inf)
        return
    for rows in runs(num_rows, limits.fitting((parts + 1) * heads * dim * 12, call.out.device)):
        lses = call.lses[:, rows, :, None]
        present = lses.isfinite()
        lses = torch.where(present, lses, -torch.inf)
        peak = lses.amax(0)
        shares = (lses - zero_if_empty(peak)).exp_()
        weighted = (call.outs[:, rows] * shares).masked_fill_(~present, 0).sum(0)
        call.out[rows], call.out_lse[rows] = finish(weighted, shares.sum(0), peak, call.sink)


def zero_if_empty(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak == -torch.inf, 0)


def finish(weighted: Tensor, total: Tensor, peak: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and lse, from sums of `exp(score - peak)` with and without the values."""
    lse, divisor = peak + total.log(), total
    if sink is not None:
        divisor = total + (sink[:, None] - peak).exp_()
    return weighted.div_(divisor.masked_fill(total == 0, 1)), lse[..., 0]
