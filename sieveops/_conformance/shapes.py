"""Batch shapes and checks that the cases of several ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sieveops._conformance.case import QUICK, SMALL, Cases
from sieveops._conformance.scenes import INT32_MAX, fill, garbage
from sieveops._conformance.trial import Call, Trial, results_of
from sieveops._data.batch import Batch
from sieveops.conformance.compare import Mismatch

MIB = 1 << 20

# Every way in which a `Batch` can describe its rows, at lengths that the interpreter can afford.
BATCHES: dict[str, dict[str, Any]] = {
    "per_row_lengths": {"lengths": (130, 64), "rows": 2, "kind": "paged"},
    "verify": {"lengths": (129, 2), "rows": 3},
    "ragged": {"lengths": (70, 9, 0, 130), "rows": (2, 0, 0, 3), "padding": 2},
    "ragged_per_row_lengths": {"lengths": (70, 130), "rows": (1, 2), "padding": 1, "kind": "paged"},
    "packed": {"lengths": (70, 131), "rows": (2, 1), "kind": "packed"},
    "packed_with_padding": {"lengths": (70, 131), "rows": (2, 1), "kind": "packed", "padding": 1},
    "compressed": {"lengths": (517, 3), "rows": 3, "ratio": 4},
    "clamped": {"lengths": (200, 50), "max_length": 77},
    "bound_past_table": {"lengths": (128, 50), "max_length": 301},
    "wide_table": {"lengths": (70, 1), "capacity": 1024},
    "nothing_seen": {"lengths": (0, -3)},
    "no_rows": {"lengths": (), "rows": ()},
    "only_padding": {"lengths": (), "rows": (), "padding": 2},
}


def uneven(count: int, longest: int) -> tuple[int, ...]:
    """The same scatter of lengths for every seed; the first is the longest."""
    return tuple(longest - (index * 7919) ** 2 % longest for index in range(count))


def with_batch(call: Call, **changes: Tensor) -> Call:
    """The call with some of its batch's tensors replaced."""
    batch = call["batch"]
    if "plain_topk" in call.arguments:
        call = call.but(plain_topk=False)
    parts: dict[str, Any] = {
        name: changes.get(name, getattr(batch, name)) for name in ("lengths", "block_table", "cu_seqlens_q")
    }
    if batch.is_causal:
        options: dict[str, Any] = {"compress_ratio": batch.compress_ratio, "max_length": batch.max_length}
        return call.but(batch=Batch.causal(parts.pop("lengths"), **parts, **options))
    return call.but(batch=Batch(**parts, starts=changes.get("starts", batch.starts), max_length=batch.max_length))


def bad_pages(t: Trial, builder: Callable[..., Call], index_dtype: torch.dtype = torch.int32, **params: Any) -> Call:
    """Pages outside the cache, in the middle of requests."""
    call = builder(t, **params)
    table = garbage(t, call["batch"].block_table.to(index_dtype), 0.35, call["cache"].num_pages)
    table[0, 1] = call["cache"].num_pages
    return with_batch(call, block_table=table)


def bad_lengths(t: Trial, builder: Callable[..., Call], **params: Any) -> Call:
    """Lengths that are negative or far beyond the table, whose pages are all written."""
    call = builder(t, lengths=(128,) * 4, **params)
    page_size = call["cache"].page_size
    fill(t, call["cache"], call["batch"].block_table[..., None] * page_size + t.arange(page_size))
    lengths = t.ints([INT32_MAX, -INT32_MAX - 1, 129, -1]).repeat_interleave(len(call["batch"].lengths) // 4)
    return with_batch(call, lengths=lengths)


def bad_starts(t: Trial, builder: Callable[..., Call], **params: Any) -> Call:
    """Packed runs that hang over either end of the cache, or lie far outside it."""
    call = builder(t, lengths=(128,) * 5, kind="packed", **params)
    cache = call["cache"]
    fill(t, cache, t.arange(cache.num_slots))
    return with_batch(call, starts=t.ints([-50, cache.num_slots - 30, INT32_MAX - 5, -INT32_MAX - 1, cache.num_slots]))


def bad_bounds(t: Trial, builder: Callable[..., Call], **params: Any) -> None:
    """A `cu_seqlens_q` out of order has no right result, but may not make a kernel stray or hang."""
    call = builder(t, lengths=(130, 70, 100, 64), rows=(2, 1, 3, 1), **params)
    for bounds in ([0, 5, 2, 9, 3], [-4, 1, INT32_MAX, 3, 7], [7, 6, -INT32_MAX - 1, 0, INT32_MAX]):
        t.run(with_batch(call, cu_seqlens_q=t.ints(bounds)))


def late_first_row(t: Trial, builder: Callable[..., Call], **params: Any) -> Call:
    """Rows before the first request are padding too."""
    call = builder(t, lengths=(130, 70), rows=(2, 1), padding=2, **params)
    fill(t, call["cache"], t.arange(call["cache"].num_slots))
    return with_batch(call, cu_seqlens_q=call["batch"].cu_seqlens_q + 1)


def peak_memory_within(t: Trial, placed: Call, allowance: int) -> Any:
    """Runs a call, which may take `allowance` bytes beyond its results. Returns them."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = t.launch(placed)
    extra = torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in results_of(result))
    if extra > allowance:
        raise Mismatch(f"took {extra / MIB:.1f} MiB beyond its results, expected at most {allowance / MIB:.1f}")
    return result


def add_batch_cases(cases: Cases, builder: Callable[..., Call], prefix: str = "", **params: Any) -> None:
    """Every kind of `Batch`, and garbage in each of its tensors."""
    size = QUICK if prefix else SMALL
    for name, shape in BATCHES.items():
        cases.add(f"{prefix}batch/{name}", size, builder, **shape, **params)
    for name, body, shape in (
        ("batch/late_first_row", late_first_row, {}),
        ("garbage/pages", bad_pages, {"lengths": (330, 200)}),
        ("garbage/pages/int64", bad_pages, {"lengths": (700, 450), "rows": 2, "index_dtype": torch.int64}),
        ("garbage/lengths/causal", bad_lengths, {"rows": 2}),
        ("garbage/lengths/per_row", bad_lengths, {"kind": "paged"}),
        ("garbage/starts", bad_starts, {}),
        ("garbage/cu_seqlens_q", bad_bounds, {}),
    ):
        cases.add(prefix + name, QUICK if "int64" in name else size, body, builder=builder, **shape, **params)


def many_requests(t: Trial, call: Call, requests: int) -> Call:
    """A call of eight one-row requests, repeated in random order until there are this many."""
    order, batch = t.integers(0, 8, requests), call["batch"]
    names = [name for name in ("q", "weights", "indices") if name in call.arguments]
    by_row = {name: call[name].view(torch.uint8)[order].view(call[name].dtype) for name in names}
    return with_batch(call.but(**by_row), lengths=batch.lengths[order], block_table=batch.block_table[order])
