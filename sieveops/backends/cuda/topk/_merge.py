"""Launches merge.cu."""

from collections.abc import Iterator

from sieveops.backends.cuda._jit import KernelSpec
from sieveops.backends.cuda._launch import load
from sieveops.dispatch import Combination, MergeTopkCall

_THREADS = 1024
_SPEC = KernelSpec("topk/merge.cu", "merge_topk", "4P6q3i", (("THREADS", _THREADS),))


def objections(combination: Combination) -> list[str]:
    candidates = combination.parts * combination.dim
    return [f"needs fewer than 2^31 candidates a row, got {candidates}"] if candidates >= 2**31 else []


def variants() -> Iterator[KernelSpec]:
    yield _SPEC


def run(call: MergeTopkCall) -> None:
    positions, scores, out, out_scores = call.positions, call.scores, call.out, call.out_scores
    parts, rows, width = positions.shape
    load(_SPEC, positions.get_device()).launch(
        (rows, 1, 1),
        _THREADS,
        0,
        positions.data_ptr(),
        scores.data_ptr(),
        out.data_ptr(),
        out_scores.data_ptr(),
        *positions.stride()[:2],
        *scores.stride()[:2],
        out.stride(0),
        out_scores.stride(0),
        parts,
        width,
        call.k,
    )
