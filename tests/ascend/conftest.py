"""The `npu` fixture: each chip in turn on CPU tensors or, under `ci/ascend`, one chip on the real wheel's `npu:0`."""

from typing import NamedTuple

import pytest
import torch
from torch.utils import _pytree as pytree

import sieveops as so
from sieveops.conformance import compare
from tests.ascend.simulator import on_cpu, on_wheel, rules
from tests.ascend.simulator.kernels import Launch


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


def pytest_generate_tests(metafunc):
    if "npu" in metafunc.fixturenames:
        chips = [on_wheel.CHIP_OF_SOC[on_wheel.SOC]] if on_wheel.SOC in on_wheel.CHIP_OF_SOC else ["a2", "a3", "a5"]
        metafunc.parametrize("npu", chips, indirect=True)


@pytest.fixture
def npu(request):
    torch.manual_seed(0)
    chip = request.param
    if not on_wheel.SOC:
        with on_cpu.simulate(chip) as kernels:
            yield Npu(chip, "cpu", kernels.launches)
        return
    launches = on_wheel.start().launches
    launches.clear()
    so.reload_env()
    with rules.enforced(chip):
        yield Npu(chip, "npu:0", launches)
