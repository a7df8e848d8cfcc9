"""The indexer's training kernels, in the simulator."""

import math

import pytest
import torch

from sieveops import train
from tests.backends.cuda.simulator import simulated_h100
from tests.backends.cuda.simulator.cases import kernels_that_pass


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ("attention_target/many_tiles/h64", "sum_heads"),
        ("attention_target/many_tiles/h99", "sum_heads"),
        ("indexer_scores/many_tiles", "sum_heads"),
        ("indexer_scores_backward/many_tiles", "scores_backward"),
        ("indexer_scores_backward/layout/misaligned", "scores_backward"),
    ],
)
def test_case_passes(case, kernel):
    assert set(kernels_that_pass(case)) == {f"sm90/picks/{kernel}.cu"}


def scores_of_an_infinite_key():
    q, keys = torch.ones(1, 5, 16, dtype=torch.bfloat16), torch.ones(2, 16, dtype=torch.bfloat16)
    keys[1, 0] = -math.inf
    return q, torch.ones(1, 5), keys, torch.tensor([[0, 1, 2]])


def test_the_heads_that_pad_a_tile_take_no_part():
    with simulated_h100():
        scores = train.indexer_scores(*scores_of_an_infinite_key(), backend="cuda_sm90")
    assert scores.tolist() == [[80, 0, -math.inf]]
