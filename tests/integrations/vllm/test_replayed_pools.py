"""Pools in steps with padding, which the engine makes only for graphs."""

import pytest
import torch

from tests.integrations.vllm.isolated import in_new_process

DIM = 8
# The last request is padding. In the third step, the second goes back over rejected drafts.
STEPS = [
    [range(125), range(3), range(0)],
    [range(125, 126), range(3, 131), range(0)],
    [range(126, 130), range(127, 129), range(0)],
    [range(130, 256), range(129, 130), range(0)],
]


def expected_pool(tokens, bias, ratio, number):
    values, gates = tokens.chunk(2, 1)
    gates = gates + bias.repeat(len(tokens) // ratio, 1)
    own, earlier = slice(number * ratio, (number + 1) * ratio), slice(max(number - 1, 0) * ratio, number * ratio)
    values, gates = (
        torch.cat((each[earlier, :DIM], each[own, DIM:])) if ratio == 4 else each[own] for each in (values, gates)
    )
    return (gates.softmax(0) * values).sum(0)


@pytest.mark.parametrize("ratio", [2, 4, 128])
def test_a_trace_of_an_empty_step_serves_every_step(ratio):
    torch.manual_seed(0)
    width = 2 * DIM if ratio == 4 else DIM
    tokens, bias = torch.randn(3, 256, 2 * width), torch.randn(ratio, width)
    results = in_new_process("tests.integrations.vllm.replayed_pools:replay", tokens, bias, ratio, STEPS)
    for step, pools in zip(STEPS, results, strict=True):
        finished = [(owner, p // ratio) for owner, rows in enumerate(step) for p in rows if (p + 1) % ratio == 0]
        assert [each[:2] for each in pools] == finished
        for owner, number, row in pools:
            torch.testing.assert_close(torch.tensor(row), expected_pool(tokens[owner], bias, ratio, number))
