"""What only the real torch_npu wheel can show. `ci/ascend` runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sieveops as so
from sieveops._conformance.environment import describe_environment
from sieveops._conformance.runner import Runner
from sieveops._dispatch.hardware import probe
from sieveops.conformance import compare
from tests.backends.ascend.simulator import on_wheel, rules

pytestmark = pytest.mark.skipif(not on_wheel.SOC, reason="runs under ci/ascend")


def python(*arguments, **variables):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_chip_is_read_from_the_tensors_device(npu):
    assert probe(npu.put(torch.ones(1)).device).name == npu.chip


def test_a_report_does_not_pass_for_hardware(npu):
    assert describe_environment(Runner(npu.device))["hardware"]["name"] == f"SIMULATED {on_wheel.SOC}"


def test_the_docs_sample_takes_the_paged_routes(npu):
    page = (Path(__file__).parents[3] / "docs/ascend.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names)
    assert [launch[:2] for launch in npu.launches[-2:]] == [("quantized_indexer", "PA_BSND"), ("attention", "PA_BSND")]
    out, q, kv, positions, batch = (names[name] for name in ("out", "q", "kv", "positions", "batch"))
    compare.verify(so.sparse_attention, out, q, kv, positions, 192**-0.5, batch=batch)


def test_an_op_that_torch_npu_lacks_breaks_the_rules(npu):
    values = npu.put(torch.ones(4))
    with rules.Rules(npu.chip, []), pytest.raises(rules.Violation, match="between the host and the device"):
        torch.special.zeta(values, values)


@pytest.mark.skipif(on_wheel.SOC != "Ascend910B3", reason="the same for every chip")
class TestMachines:
    def test_an_unknown_soc(self):
        status, output = python("-m", "sieveops", "explain", "sparse_attention", SIMULATED_SOC="Ascend310P3")
        assert status == 0 and "on npu: torch" in output and "SoC 202 is not an Ascend A2" in output

    @pytest.mark.parametrize("autoload", ["0", "1"])
    def test_without_cann(self, autoload):
        command = ("-m", "sieveops", "info", "--device", "npu")
        status, output = python(*command, LD_LIBRARY_PATH="", TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
        assert status != 0 and "source CANN's set_env.sh" in output.splitlines()[-1]
