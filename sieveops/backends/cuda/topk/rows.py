"""Launches topk.cu."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops.backends.cuda.batch_view import BATCH_VIEW
from sieveops.backends.cuda.codec import constant
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import Kernel, address, load
from sieveops.backends.cuda.params import I32, I64, POINTER, FieldType, Fill, Struct, Values
from sieveops.backends.cuda.partition import Partition, current_partition, prepared_by_partition
from sieveops.dispatch import Combination, TopkCall

features = ("lengths", "column_starts", "return_scores")

THREADS = 256
_STORAGE_BYTES = 22 << 10
_CANDIDATE_BYTES = 8
_CAPACITIES = (6144, 12288, 24576)  # of the list of candidates, which needs room for about 3 k
_LEAST_PART = 2048  # a block with an SM to itself gains from a team until its part is this short
_COPIED_PART = 8192  # the longest that a block holds whole
_LEAST_SAMPLED_K = 2048  # a smaller k is sampled no more densely

_FIELDS: dict[str, FieldType] = {
    "scores": POINTER,
    "out": POINTER,
    "out_scores": POINTER,
    "stride": I64,
    "out_stride": I64,
    "out_scores_stride": I64,
    "width": I64,
    "k": I32,
    "capacity": I32,
    "cluster_shift": I32,
    "part_shift": I32,
    "sample_density": I32,
    "first_row": I32,
}
_PARAMS = Struct("Params", **_FIELDS, lengths=POINTER, column_starts=POINTER)
BATCH_PARAMS = Struct("Params", **_FIELDS, batch=BATCH_VIEW)

Selector = Callable[[Tensor, Values, Tensor, Tensor | None], None]  # takes logits, a `batch_view`, out and out_scores


class _Plan(NamedTuple):
    kernel: Kernel
    shared_bytes: int
    capacity: int
    cluster: int
    part: int  # the longest that is not worth splitting further


def spec(dtype: torch.dtype, from_batch: bool) -> KernelSpec:
    defines = (
        ("THREADS", THREADS),
        ("STORAGE_BYTES", _STORAGE_BYTES),
        ("SCORE_ELEMENT", constant(dtype)),
        ("SCORE_BYTES", dtype.itemsize),
        ("FROM_BATCH", from_batch),
    )
    return KernelSpec("topk/topk.cu", "topk", BATCH_PARAMS if from_batch else _PARAMS, defines)


def objections(combination: Combination) -> list[str]:
    return []


def variants() -> Iterator[KernelSpec]:
    yield from (spec(dtype, False) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    yield spec(torch.float32, True)


@prepared_by_partition
def run(call: TopkCall, partition: Partition) -> Callable[[TopkCall], None]:
    launch, fill = _prepare(call.scores, call.k, call.out, call.out_scores, partition, 0, from_batch=False)
    return lambda call: launch(
        fill(
            scores=call.scores.data_ptr(),
            out=call.out.data_ptr(),
            out_scores=address(call.out_scores),
            lengths=address(call.lengths),
            column_starts=address(call.column_starts),
        )
    )


def select_seen(
    logits: Tensor, view: Values, k: int, out: Tensor, out_scores: Tensor | None, first_row: int = 0
) -> None:
    """`indexer_topk`'s picks from the fp32 logits of the rows of a `batch_view` that begin at `first_row`.

    Cells below a row's length must be written, with -inf where it does not see them. A row no longer than k is read
    only for `out_scores`. Unless the view's limit is k or less, the batch is read while the stream's previous kernel
    still runs: that must be the one that writes the logits, and it must wait for its inputs before it allows the next.
    """
    partition = current_partition(logits.get_device())
    prepare_seen(logits, k, out, out_scores, partition, first_row)(logits, view, out, out_scores)


def prepare_seen(
    logits: Tensor, k: int, out: Tensor, out_scores: Tensor | None, partition: Partition, first_row: int = 0
) -> Selector:
    """`select_seen` for any tensors of these shapes and strides."""
    launch, fill = _prepare(logits, k, out, out_scores, partition, first_row, from_batch=True)
    return lambda logits, view, out, out_scores: launch(
        fill(scores=logits.data_ptr(), out=out.data_ptr(), out_scores=address(out_scores), batch=view)
    )


def _prepare(
    scores: Tensor,
    k: int,
    out: Tensor,
    out_scores: Tensor | None,
    partition: Partition,
    first_row: int,
    *,
    from_batch: bool,
) -> tuple[Callable[[Values], None], Fill]:
    """The launch, and what fills its parameters given the addresses."""
    rows, width = scores.shape
    kernel, shared_bytes, capacity, cluster, part = _plan(partition, scores.dtype, from_batch, rows, width, k)
    fill = prepare_params(scores, k, out, out_scores, first_row, capacity, cluster, part, from_batch=from_batch)
    grid = (rows * cluster, 1, 1)
    return lambda params: kernel.launch(grid, THREADS, shared_bytes, params, cluster), fill


def prepare_params(
    scores: Tensor,
    k: int,
    out: Tensor,
    out_scores: Tensor | None,
    first_row: int,
    capacity: int,
    cluster: int = 1,
    part: int = _COPIED_PART,
    *,
    from_batch: bool,
) -> Fill:
    """What fills `Params`, given the addresses."""
    return (BATCH_PARAMS if from_batch else _PARAMS).partial(
        stride=scores.stride(0),
        out_stride=out.stride(0),
        out_scores_stride=0 if out_scores is None else out_scores.stride(0),
        width=scores.shape[1],
        k=k,
        capacity=capacity,
        cluster_shift=cluster.bit_length() - 1,
        part_shift=part.bit_length() - 1,
        sample_density=-(-(2**31) // max(k, _LEAST_SAMPLED_K)),
        first_row=first_row,
    )


def shared_bytes_for(capacity: int) -> int:
    return _STORAGE_BYTES + capacity * _CANDIDATE_BYTES


@lru_cache(maxsize=4096)
def _plan(partition: Partition, dtype: torch.dtype, from_batch: bool, rows: int, width: int, k: int) -> _Plan:
    kernel = load(spec(dtype, from_batch), partition.device)
    capacity = next((capacity for capacity in _CAPACITIES if 14 * k <= 5 * capacity), 0)
    shared_bytes = shared_bytes_for(capacity)
    cluster, part = _team(kernel, shared_bytes, rows, width, partition) if width > k else (1, _LEAST_PART)
    return _Plan(kernel, shared_bytes, capacity, cluster, part)


def _team(kernel: Kernel, shared_bytes: int, rows: int, width: int, partition: Partition) -> tuple[int, int]:
    """The size of a row's cluster, and the longest part that is not worth splitting further."""
    # Sixteen blocks are slow to find room at once, so they are kept for rows that eight cannot hold.
    for size, part in ((16, _COPIED_PART), (8, _LEAST_PART), (4, _LEAST_PART), (2, _LEAST_PART)):
        if width > size // 2 * part and rows <= min(
            partition.sms // size, _resident_clusters(kernel, shared_bytes, size, partition)
        ):
            return size, _LEAST_PART
    # Two blocks on an SM hide each other's waits.
    if width > _COPIED_PART and rows <= _resident_clusters(kernel, shared_bytes, 2, partition):
        return 2, _COPIED_PART
    return 1, _COPIED_PART


@cache
def _resident_clusters(kernel: Kernel, shared_bytes: int, size: int, partition: Partition) -> int:
    return kernel.resident_clusters(THREADS, shared_bytes, size, partition)
