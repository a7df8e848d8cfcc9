"""A CUDA backend as a table of op modules."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from sieveops._dispatch.prepared import Prepared
from sieveops.backends.cuda.codec import CODE_OF_NAME
from sieveops.backends.cuda.jit import KernelSpec, toolchain_problem
from sieveops.backends.cuda.portable.narrow import NARROW, prepare_narrow
from sieveops.backends.priorities import Priority
from sieveops.backends.table import Serves, TableBackend
from sieveops.dispatch import Combination, Hardware, Support


class OpModule(Protocol):
    """A module that runs one op. It imports neither the CUDA bindings nor Triton until it runs."""

    @property
    def features(self) -> tuple[str, ...]:
        """The optional arguments that it has implemented."""

    def objections(self, combination: Combination) -> list[str]:
        """Why it cannot run such a call, with the values at fault."""

    @property
    def run(self) -> Callable[[Any], None]:
        """A plain function, or a `Prepared` one."""

    def variants(self) -> Iterable[KernelSpec]:
        """Every kernel that `run` may compile, for the compile gate; of one that is compiled for each model, a few."""


class CudaBackend(TableBackend):
    family = "cuda"
    elements = frozenset(CODE_OF_NAME)  # the portable kernels'; each of the others lists its formats
    invariant_logits = True
    chips: tuple[str, ...]

    def __init__(self, ops: Mapping[str, OpModule]) -> None:
        super().__init__({op: Serves(_with_narrowing(module.run), *module.features) for op, module in ops.items()})
        self._ops = ops

    def supports_combination(self, combination: Combination) -> Support:
        reasons = self.hardware_objections(combination.hardware) or self._ops[combination.op].objections(combination)
        return Support.no(*reasons) if reasons else Support.yes(Priority.CUDA, self.notes(combination))

    def notes(self, combination: Combination) -> tuple[str, ...]:
        """What to change in a call that takes a slower path."""
        return ()

    def hardware_objections(self, hardware: Hardware) -> list[str]:
        if hardware.name not in self.chips:
            return [f"needs {' or '.join(self.chips)}, got {hardware.name}"]
        problem = None if hardware.assumed else toolchain_problem(hardware.name)
        return [problem] if problem else []

    def variants(self) -> Iterator[KernelSpec]:
        yield from dict.fromkeys(spec for module in self._ops.values() for spec in module.variants())
        yield NARROW


def _with_narrowing(run: Callable[[Any], None]) -> Prepared[Any]:
    return Prepared(run.prepare if isinstance(run, Prepared) else lambda _: run, prepare_narrow)
