"""Index arithmetic: what a row sees, `to_slots`, `window_indices` and `localize`."""

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.chunks import runs
from sieveops._data.ordering import marked_columns
from sieveops.backends.torch import limits
from sieveops.backends.torch.storage import inside
from sieveops.dispatch import LocalizeCall, ToSlotsCall, WindowIndicesCall

BYTES_PER_INDEX = 64  # of temporaries, at most, while an index is translated


class RowView:
    """A batch resolved for its rows.

    Attributes:
        lengths: `[T]`, clamped.
        origins: int64 `[T]`, each row's request when paged, and its first slot when packed. Rows of one origin map
            positions to slots alike.
    """

    def __init__(self, batch: Batch, cache: PagedCache, num_rows: int) -> None:
        self._cache, self._table = cache, batch.block_table
        empty = cache.num_pages == 0 or batch.num_requests == 0
        self.limit = 0 if empty else batch.length_limit(cache)
        self.lengths = batch.row_lengths(num_rows).clamp(max=self.limit)
        if batch.block_table is not None:
            self.origins = batch.row_requests(num_rows)
        else:
            self.origins = torch.zeros_like(self.lengths, dtype=torch.int64)
            if batch.starts is not None:
                self.origins += batch.starts

    def longest(self, rows: slice) -> int:
        """A bound on these rows' lengths that is known on the host."""
        return int(self.lengths[rows].max()) if limits.is_host(self.lengths.device) else self.limit

    def slots(self, rows: slice, positions: Tensor) -> Tensor:
        """The int64 slots of positions in `[0, limit)`, whatever the rows' lengths. They may lie outside the cache."""
        origins = self.origins[rows, None]
        if self._table is None:
            return origins + positions
        # Ascend divides int64, and indexes by tensors of unequal shapes, on a slow side processor.
        page_size, positions = self._cache.page_size, positions.int()
        pages = self._table[torch.broadcast_tensors(origins, (positions // page_size).long())]
        return pages.long() * page_size + positions % page_size

    def translate(self, rows: slice, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The int64 slots of any `positions [rows, K]`, and which of them their row sees."""
        seen = (positions >= 0) & (positions < self.lengths[rows, None])
        if self.limit == 0:
            return torch.zeros_like(seen, dtype=torch.int64), seen
        slots = self.slots(rows, torch.where(seen, positions, 0))
        return slots, seen & inside(slots, self._cache)


def _row_tiles(out: Tensor) -> list[slice]:
    return list(runs(len(out), limits.fitting(out.shape[1] * BYTES_PER_INDEX, out.device)))


def to_slots(call: ToSlotsCall) -> None:
    view = RowView(call.batch, call.cache, len(call.out))
    for rows in _row_tiles(call.out):
        slots, seen = view.translate(rows, call.positions[rows])
        call.out[rows] = torch.where(seen, slots, -1)


def window_indices(call: WindowIndicesCall) -> None:
    offsets = torch.arange(call.window, dtype=torch.int32, device=call.out.device)
    for rows in _row_tiles(call.out):
        lengths = call.lengths[rows, None]
        call.out[rows] = torch.where(offsets < lengths, lengths.clamp(min=call.window) - call.window + offsets, -1)


def localize(call: LocalizeCall) -> None:
    width = call.out.shape[1]
    if width == 0:
        call.out_counts.zero_()
        return
    for rows in _row_tiles(call.out):
        positions = call.positions[rows]
        blocks = positions // call.interleave
        owned = (positions >= 0) & (blocks % call.world_size == call.rank)
        local = blocks // call.world_size * call.interleave + positions % call.interleave
        columns, present = marked_columns(owned, width)
        call.out[rows] = torch.where(present, local.gather(1, columns), -1)
        call.out_counts[rows] = owned.sum(1)
