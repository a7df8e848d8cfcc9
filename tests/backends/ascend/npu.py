"""A test's handle on a simulated chip."""

from typing import NamedTuple

import torch

from sieveops._torch_internals import pytree
from sieveops.conformance import compare
from tests.backends.ascend.simulator.kernels import Launch


class Npu(NamedTuple):
    chip: str
    device: str
    launches: list[Launch]

    def put(self, tree):
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), tree)

    def verify(self, op, *args, **kwargs):
        """Runs an op on this chip's backend, holds the result against the oracle, and returns it on the CPU."""
        self.launches.clear()
        args, kwargs = self.put((args, kwargs))
        result = op(*args, **kwargs, backend=f"ascend_{self.chip}")
        compare.verify(op, result, *args, **kwargs)
        return pytree.tree_map(torch.Tensor.cpu, result)
