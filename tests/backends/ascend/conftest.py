"""The `npu` fixture: each chip in turn on CPU tensors or, under `ci/ascend`, one chip on the real wheel's `npu:0`."""

import pytest
import torch

import sieveops as so
from tests.backends.ascend.npu import Npu
from tests.backends.ascend.simulator import on_cpu, on_wheel, rules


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
