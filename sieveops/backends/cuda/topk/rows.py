"""Launches topk.cu."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache

import torch
from torch import Tensor

from sieveops._dispatch.prepared import Prepared
from sieveops.backends.cuda.batch_view import BATCH_VIEW
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import Kernel, address, load, multiprocessors
from sieveops.dispatch import Combination, TopkCall

features = ("lengths", "column_starts", "return_scores")

_THREADS = 256
_STORAGE_BYTES = 22 << 10
_CANDIDATE_BYTES = 8
_CAPACITIES = (6144, 12288, 24576)  # of the list of candidates, which needs room for about 3 k
_LEAST_PART = 2048  # a block with an SM to itself gains from a team until its part is this short
_COPIED_PART = 8192  # the longest that a block holds whole
_LEAST_SAMPLED_K = 2048  # a smaller k is sampled no more densely

# Takes the scores, the addresses that lead `Params`' last fields, `out` and `out_scores`.
Launch = Callable[[Tensor, tuple[int, ...], Tensor, Tensor | None], None]


def _spec(dtype: torch.dtype, from_batch: bool) -> KernelSpec:
    defines = (
        ("THREADS", _THREADS),
        ("STORAGE_BYTES", _STORAGE_BYTES),
        ("SCORE_TYPE", str(dtype).removeprefix("torch.")),
        ("SCORE_BYTES", dtype.itemsize),
        ("FROM_BATCH", from_batch),
    )
    return KernelSpec("topk/topk.cu", "topk", "3P4q6i" + (BATCH_VIEW if from_batch else "2P"), defines)


def objections(combination: Combination) -> list[str]:
    return []


def variants() -> Iterator[KernelSpec]:
    yield from (_spec(dtype, False) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    yield _spec(torch.float32, True)


@Prepared
def run(call: TopkCall) -> Callable[[TopkCall], None]:
    launch = _prepare(call.scores, call.k, call.out, call.out_scores, 0, ())
    return lambda call: launch(
        call.scores, (address(call.lengths), address(call.column_starts)), call.out, call.out_scores
    )


def select_seen(
    logits: Tensor, view: tuple[int, ...], k: int, out: Tensor, out_scores: Tensor | None, first_row: int = 0
) -> None:
    """`indexer_topk`'s picks from the fp32 logits of the rows of a `batch_view` that begin at `first_row`.

    Cells below a row's length must be written, with -inf where it does not see them. A row no longer than k is read
    only for `out_scores`. Unless the view's limit is k or less, the batch is read while the stream's previous kernel
    still runs: that must be the one that writes the logits, and it must wait for its inputs before it allows the next.
    """
    _prepare(logits, k, out, out_scores, first_row, view[4:])(logits, view[:4], out, out_scores)


def prepare_seen(logits: Tensor, view: tuple[int, ...], k: int, out: Tensor, out_scores: Tensor | None) -> Launch:
    """`select_seen` for any tensors of these shapes and strides, and any `batch_addresses`."""
    return _prepare(logits, k, out, out_scores, 0, view[4:])


def _prepare(
    scores: Tensor, k: int, out: Tensor, out_scores: Tensor | None, first_row: int, batch_fields: tuple[int, ...]
) -> Launch:
    rows, width = scores.shape
    kernel, shared_bytes, cluster, settings = _plan(
        scores.get_device(), scores.dtype, bool(batch_fields), rows, width, k
    )
    grid = (rows * cluster, 1, 1)
    fields = (scores.stride(0), out.stride(0), 0 if out_scores is None else out_scores.stride(0), *settings, first_row)

    def launch(scores: Tensor, addresses: tuple[int, ...], out: Tensor, out_scores: Tensor | None) -> None:
        tensors = (scores.data_ptr(), out.data_ptr(), address(out_scores))
        kernel.launch(grid, _THREADS, shared_bytes, *tensors, *fields, *addresses, *batch_fields, cluster=cluster)

    return launch


@lru_cache(maxsize=4096)
def _plan(
    device: int, dtype: torch.dtype, from_batch: bool, rows: int, width: int, k: int
) -> tuple[Kernel, int, int, tuple[int, ...]]:
    """The kernel, its shared bytes and cluster size, and the fields of `Params` from `width` on."""
    kernel = load(_spec(dtype, from_batch), device)
    capacity = next((capacity for capacity in _CAPACITIES if 14 * k <= 5 * capacity), 0)
    shared_bytes = _STORAGE_BYTES + capacity * _CANDIDATE_BYTES
    cluster, part = _team(kernel, shared_bytes, rows, width, multiprocessors(device)) if width > k else (1, _LEAST_PART)
    density = -(-(2**31) // max(k, _LEAST_SAMPLED_K))
    settings = (width, k, capacity, cluster.bit_length() - 1, part.bit_length() - 1, density)
    return kernel, shared_bytes, cluster, settings


def _team(kernel: Kernel, shared_bytes: int, rows: int, width: int, sms: int) -> tuple[int, int]:
    """The size of a row's cluster, and the longest part that is not worth splitting further."""
    # Sixteen blocks are slow to find room at once, so they are kept for rows that eight cannot hold.
    for size, part in ((16, _COPIED_PART), (8, _LEAST_PART), (4, _LEAST_PART), (2, _LEAST_PART)):
        if width > size // 2 * part and rows <= min(sms // size, _resident_clusters(kernel, shared_bytes, size)):
            return size, _LEAST_PART
    # Two blocks on an SM hide each other's waits.
    if width > _COPIED_PART and rows <= _resident_clusters(kernel, shared_bytes, 2):
        return 2, _COPIED_PART
    return 1, _COPIED_PART


@cache
def _resident_clusters(kernel: Kernel, shared_bytes: int, size: int) -> int:
    return kernel.resident_clusters(_THREADS, shared_bytes, size)
