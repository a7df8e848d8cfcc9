"""Cuts rows and batches into runs, with no host synchronisation."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sieveops._data.batch import Batch


def row_chunks(batch: Batch, num_rows: int, max_rows: int) -> Iterator[tuple[slice, Batch]]:
    """Yields runs of at most `max_rows` rows (at least one), each with the batch that describes just those rows."""
    max_rows = max(max_rows, 1)
    if num_rows <= max_rows:
        yield slice(0, num_rows), batch
        return
    lengths = batch.row_lengths(num_rows) if batch.is_causal or batch.cu_seqlens_q is not None else batch.lengths
    table, bounds = batch.block_table, batch.cu_seqlens_q
    if table is None or bounds is not None:
        for rows in even_runs(0, num_rows, max_rows):
            starts = None if batch.starts is None else batch.starts[rows]
            shifted = None if bounds is None else (bounds.clamp(rows.start, rows.stop) - rows.start).to(torch.int32)
            yield rows, Batch(lengths[rows], table, cu_seqlens_q=shifted, starts=starts, max_length=batch.max_length)
        return
    # A uniform batch is cut between requests, or within one, so that each chunk is uniform too.
    rows_each = num_rows // table.shape[0]
    for requests in even_runs(0, table.shape[0], max(max_rows // rows_each, 1)):
        for rows in even_runs(requests.start * rows_each, requests.stop * rows_each, max_rows):
            yield rows, Batch(lengths[rows], table[requests], max_length=batch.max_length)


def rows_of(tensor: Tensor | None, rows: slice) -> Any:
    """A run of an optional tensor's rows. It spares the view, and its microseconds, when the run is all of them."""
    return tensor if tensor is None or rows.stop - rows.start == tensor.shape[0] else tensor[rows]


def even_runs(start: int, stop: int, longest: int) -> Iterator[slice]:
    """The fewest runs of at most `longest` that cover a range which is not empty, of about equal length."""
    count = -(-(stop - start) // longest)
    step = -(-(stop - start) // count)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def runs_within(num_rows: int, budget: int, bytes_each: int) -> Iterator[slice]:
    """Even runs of rows whose scratch fits the budget, or single rows."""
    return even_runs(0, num_rows, max(budget // bytes_each, 1) if bytes_each else num_rows)


def runs(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    """Runs of `step` that cover a range; the last may be shorter."""
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))
