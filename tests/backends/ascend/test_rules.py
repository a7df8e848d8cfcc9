"""The rules catch what they are there to catch."""

import pytest
import torch

import sieveops as so
from tests.backends.ascend.simulator.rules import Rules, Violation

BREACHES = {
    "float64": lambda values, plane: values.double(),
    "fp8": lambda values, plane: values.to(torch.float8_e4m3fn),
    "scalar.*synchronises": lambda values, plane: values.sum().item(),
    "index.*synchronises": lambda values, plane: values[values > 0],
    "nonzero.*synchronises": lambda values, plane: values.nonzero(),
    "host data": lambda values, plane: torch.tensor([1, 2]),
    "clone.*copy a cache": lambda values, plane: plane[..., :4].contiguous(),
    "index_select.*copy a cache": lambda values, plane: plane[..., :4].index_select(0, values.long()),
    "-inf": lambda values, plane: (values - torch.inf).topk(2),
}


@pytest.mark.parametrize("message", BREACHES)
def test_breach(message):
    cache, values = so.PagedCache.zeros("bf16", 2, 16, dim=8), torch.ones(4)
    with Rules("a2", [cache]), pytest.raises(Violation, match=message):
        BREACHES[message](values, cache.planes[0])
