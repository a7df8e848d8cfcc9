"""A GPU backend converts int64 indices itself, in one launch each, and reads them anew in every call."""

import pytest
import torch

import sieveops as so
from tests.backends.cuda.simulator import simulated_h100
from tests.backends.triton.test_interpreter import interpret

LENGTHS = [(3, 2**32 + 1), (-(2**32) + 2, 2), (2**31, -(2**63))]
SLOTS = [
    [[8, 9, 10, -1], [4, 5, 6, 7]],
    [[-1, -1, -1, -1], [4, 5, -1, -1]],
    [[8, 9, 10, 11], [-1, -1, -1, -1]],
]


def slots_call(backend, device="cpu"):
    """Every index tensor is int64 and strided. Gives the lengths, and the call."""
    lengths = torch.zeros(4, dtype=torch.int64, device=device)[::2]
    batch = so.Batch(lengths, torch.tensor([[2, 1], [0, 0]], device=device).T, max_length=4)
    positions, cache = (
        torch.arange(4, device=device).expand(2, 4),
        so.PagedCache.zeros("fp8_index", 3, 4, device=device),
    )

    def call():
        slots = so.to_slots(positions, batch, cache, backend=backend)
        assert batch.lengths is lengths
        return slots

    return lengths, call


def assert_follows(lengths, call):
    for values, slots in zip(LENGTHS, SLOTS, strict=True):
        lengths.copy_(torch.tensor(values))
        assert call().tolist() == slots


def test_cuda_converts_each_tensor_in_each_call():
    with simulated_h100() as gpu:
        assert_follows(*slots_call("cuda_sm90"))
    assert [spec.name for spec in gpu.launches] == ["narrow", "narrow", "narrow", "to_slots"] * len(LENGTHS)


def test_slots_are_read_as_they_are():
    with simulated_h100() as gpu:
        cache, slots = so.PagedCache.zeros("bf16", 1, 4, dim=64), torch.tensor([2**32 + 1, 2])
        so.store(cache, torch.ones(2, cache.dim, dtype=torch.bfloat16), slots, backend="cuda_sm90")
        assert so.gather(cache, torch.arange(4), backend="cuda_sm90")[:, 0].tolist() == [0, 0, 1, 0]
    assert [spec.name for spec in gpu.launches] == ["store", "gather"]


@pytest.mark.slow
def test_triton_converts_each_tensor_in_each_call():
    interpret("-c", "from tests.ops.test_int64 import *; assert_follows(*slots_call('triton'))")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton"])
def test_calls_and_replays_follow_lengths_that_change_in_place(backend):
    lengths, call = slots_call(backend, "cuda")
    assert_follows(lengths, call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        slots = call()
    assert_follows(lengths, lambda: (graph.replay(), slots)[1])
