"""Runs the `sieveops` command on the simulated device, under the rules. `ci/ascend` sets up its environment."""

import sys

from sieveops._cli import main
from tests.ascend.simulator import on_wheel, rules

print(f"SIMULATED {on_wheel.SOC}: torch_npu's real wrappers over modelled kernels, not Ascend hardware", flush=True)
with rules.enforced(on_wheel.start().chip):
    sys.exit(main(sys.argv[1:]))
