"""Makes CPU tensors pass for an Ascend chip's. Calls bind against one torch_npu release's real schemas."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from unittest import mock

import torch

import sieveops
from sieveops._data import ordering
from sieveops._dispatch import hardware as chips
from sieveops.backends.ascend import vendor
from sieveops.backends.torch import limits
from tests.backends.ascend.simulator import rules
from tests.backends.ascend.simulator.kernels import Kernels
from tests.backends.ascend.simulator.schemas import RELEASES

LATEST = "2.14.0"


def forget_the_machine() -> None:
    vendor.obstacle.cache_clear()
    vendor.takes_sinks.cache_clear()
    vendor.cann_release.cache_clear()
    sieveops.reload_env()


def _define(library: torch.library.Library, text: str, kernels: Kernels) -> None:
    name, parameters = library.define(text), torch._C.parse_schema(text).arguments

    def kernel(*args, **kwargs):
        defaults = {each.name: each.default_value for each in parameters}
        return kernels.run(name, defaults | dict(zip(defaults, args, strict=False)) | kwargs)

    library.impl(name, kernel, "CPU")


@contextmanager
def simulate(chip: str, schemas: Iterable[str] = RELEASES.get(LATEST, ()), cann: str = "9.1.0") -> Iterator[Kernels]:
    kernels = Kernels(chip, cann)
    hardware, probe = chips.KNOWN_HARDWARE[chip]._replace(assumed=False), chips.probe
    with ExitStack() as stack:
        stack.callback(forget_the_machine)
        library = stack.enter_context(torch.library._scoped_library("npu", "DEF"))
        for text in schemas:
            _define(library, text, kernels)
        for name in ("torch_npu", "torch_npu.utils"):
            sys.modules[name] = ModuleType(name)
            stack.callback(sys.modules.pop, name, None)
        sys.modules["torch_npu.utils"].get_cann_version = lambda module: cann
        for name, module in list(sys.modules.items()):
            if name.startswith("sieveops.") and module is not chips and vars(module).get("probe") is probe:
                stack.enter_context(mock.patch.object(module, "probe", lambda device: hardware))
        stack.enter_context(mock.patch.object(vendor, "has_kernel", lambda kernel: True))
        stack.enter_context(mock.patch.multiple(limits, is_host=lambda _: False, has_every_dtype=lambda _: False))
        stack.enter_context(mock.patch.object(ordering, "searches_fast", lambda _: False))
        stack.enter_context(rules.enforced(chip))
        forget_the_machine()
        yield kernels
