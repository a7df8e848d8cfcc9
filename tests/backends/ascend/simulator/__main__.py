"""Runs the `sieveops` command on the simulated device, under the rules. `ci/ascend` sets up its environment."""

import sys
from collections import Counter
from unittest import mock

from torch.utils._python_dispatch import _disable_current_modes

from sieveops._cli import main
from sieveops._conformance.buffers import Buffers
from tests.backends.ascend.simulator import on_wheel, rules

print(f"SIMULATED {on_wheel.SOC}: torch_npu's real wrappers over modelled kernels, not Ascend hardware", flush=True)
kernels = on_wheel.start()
# The conformance suite poisons an op's results from inside the op; that copy is not the backend's.
with rules.enforced(kernels.chip), mock.patch.object(Buffers, "output", _disable_current_modes()(Buffers.output)):
    status = main(sys.argv[1:])
counts = Counter(f"{launch.op} {launch.layout}".strip() for launch in kernels.launches)
print("modelled launches:", ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
sys.exit(status)
