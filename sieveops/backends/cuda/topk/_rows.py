"""Launches topk.cu."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from sieveops.backends.cuda._batch_view import BATCH_VIEW
from sieveops.backends.cuda._jit import KernelSpec
from sieveops.backends.cuda._launch import Kernel, address, load, multiprocessors
from sieveops.dispatch import Combination, TopkCall

_THREADS = 512
_SOLO_LENGTH = 8192  # up to here one block is faster than a team
_LEAST_PART = 4096  # a team is as large as gives each block about this many scores
_CLUSTER_SIZES = (16, 8, 4, 2)
_CANDIDATE_BYTES = 8
_CAPACITIES = (6144, 12288, 24576)  # of the list of candidates, which needs room for 3 k


def _spec(dtype: torch.dtype, from_batch: bool) -> KernelSpec:
    defines = (
        ("THREADS", _THREADS),
        ("SOLO_LENGTH", _SOLO_LENGTH),
        ("LEAST_PART", _LEAST_PART),
        ("PREFETCH", 1),
        ("SCORE_TYPE", str(dtype).removeprefix("torch.")),
        ("SCORE_BYTES", dtype.itemsize),
        ("FROM_BATCH", from_batch),
    )
    return KernelSpec("topk/topk.cu", "topk", "3P4q4i" + (BATCH_VIEW if from_batch else "2P"), defines)


_OF_SCORES = {dtype: _spec(dtype, False) for dtype in (torch.float32, torch.float16, torch.bfloat16)}
_OF_BATCH = _spec(torch.float32, True)


def objections(combination: Combination) -> list[str]:
    return []


def variants() -> Iterator[KernelSpec]:
    yield from _OF_SCORES.values()
    yield _OF_BATCH


def run(call: TopkCall) -> None:
    scores, windows = call.scores, (address(call.lengths), address(call.column_starts))
    _launch(_OF_SCORES[scores.dtype], scores, call.k, call.out, call.out_scores, 0, windows)


def select_seen(
    logits: Tensor, view: tuple[int, ...], k: int, out: Tensor, out_scores: Tensor | None, first_row: int = 0
) -> None:
    """`indexer_topk`'s picks from the fp32 logits of the rows of a `batch_view` that begin at `first_row`.

    Cells below a row's length must be written, with -inf where it does not see them. A row no longer than k is read
    only for `out_scores`.
    """
    _launch(_OF_BATCH, logits, k, out, out_scores, first_row, view)


def _launch(
    spec: KernelSpec,
    scores: Tensor,
    k: int,
    out: Tensor,
    out_scores: Tensor | None,
    first_row: int,
    windows: tuple[int, ...],
) -> None:
    (rows, width), device = scores.shape, scores.get_device()
    kernel, capacity = load(spec, device), _capacity(k)
    cluster = 1
    if width > _SOLO_LENGTH:
        for size, most_rows in _cluster_limits(kernel, device, capacity):
            if rows <= most_rows and width > size // 2 * _LEAST_PART:
                cluster = size
                break
    kernel.launch(
        (rows * cluster, 1, 1),
        _THREADS,
        capacity * _CANDIDATE_BYTES,
        scores.data_ptr(),
        out.data_ptr(),
        address(out_scores),
        scores.stride(0),
        out.stride(0),
        0 if out_scores is None else out_scores.stride(0),
        width,
        k,
        capacity,
        cluster,
        first_row,
        *windows,
        cluster=cluster,
    )


def _capacity(k: int) -> int:
    """0 where no list is large enough, which makes the kernel work on the rows themselves."""
    for capacity in _CAPACITIES:
        if 14 * k <= 5 * capacity:
            return capacity
    return 0


@cache
def _cluster_limits(kernel: Kernel, device: int, capacity: int) -> list[tuple[int, int]]:
    """Each cluster size, largest first, with the most rows for which all blocks run at once, an SM each."""
    shared_bytes = capacity * _CANDIDATE_BYTES
    return [
        (size, min(kernel.resident_clusters(_THREADS, shared_bytes, size), multiprocessors(device) // size))
        for size in _CLUSTER_SIZES
    ]
