"""The path that every op call takes: check, select, allocate, run."""

from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._dispatch.hardware import Hardware, probe
from sieveops._dispatch.interface import CacheTraits, Combination
from sieveops._dispatch.overrides import scoped
from sieveops._dispatch.prepared import Prepared
from sieveops._dispatch.record import Record
from sieveops._dispatch.selection import Kernel, plans, select
from sieveops._ops.library import LibraryOp
from sieveops._ops.narrowing import narrowings
from sieveops._ops.sample import Sample
from sieveops._ops.signature import Signature
from sieveops._torch_internals import autocast_off, current_gpu, dispatch_modes, is_autocast_on, raw_gpu_empty

Call = TypeVar("Call", bound=Record)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MAX_PLANS = 1 << 12

DECLARED: dict[str, "Op[Any]"] = {}


class _Plan(NamedTuple):
    kernel: Kernel  # which first converts the arguments that need it
    resolved: tuple[tuple[str, Any], ...]  # the scalars that `check` converted or gave a default, and what it dropped
    results: tuple[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype], ...]  # what `allocate` made
    cuda_index: int | None


class Op(Generic[Call]):
    """One op's contract. Its record has a field for each argument of the public function, and for each result.

    Attributes:
        parts: the ops that make up a call which no backend runs whole, or none if this call has no composite form.
        serves_indexer: whether its sample call has the indexer's heads, width and format, and not attention's.
        keeps_int64: whether backends get its int64 indices as they are.
    """

    parts: Callable[[Combination], Sequence[Combination]] | None = None
    serves_indexer = False
    keeps_int64 = False

    def __init__(self, record: type[Call], function: Callable[..., Any]) -> None:
        self.name, self.record, self.function = record.op, record, function
        self._library_op = LibraryOp(record, self._run_registered)
        self._signature = Signature(record)
        DECLARED[self.name] = self

    def check(self, call: Call) -> Tensor:
        """Raises on a bad argument, resolves scalars, and returns the main input. It launches nothing.

        It may set a tensor argument to None, but never to another tensor: plans repeat what it did.
        """
        raise NotImplementedError

    def describe(self, call: Call, hardware: Hardware) -> Combination:
        """What selection may depend on, apart from the features."""
        raise NotImplementedError

    def allocate(self, call: Call) -> None:
        """The shape function: allocates the results that the caller did not pass."""
        raise NotImplementedError

    def normalize(self, call: Call) -> None:
        """Brings the inputs into the form that backends are promised."""
        raise NotImplementedError

    def sample(self, sample: Sample) -> dict[str, Any]:
        """The function's arguments in a typical decode step, for `sieveops explain` and the pins."""
        raise NotImplementedError

    def combination(self, call: Call, hardware: Hardware) -> Combination:
        return self.describe(call, hardware)._replace(features=call.features_in_use())

    def is_empty(self, call: Any) -> bool:
        return bool(call.out.numel() == 0)

    def compose(self, call: Call, backend: str | None) -> None:
        """The composite form, for an op that has `parts`."""
        raise NotImplementedError

    def __call__(self, call: Call, backend: str | None) -> None:
        # Entering torch.ops costs more than a launch, so only tracers take that path.
        if torch.compiler.is_compiling() or dispatch_modes():
            self.check(call)
            self._trace(call, backend)
        else:
            self._run_eagerly(call, backend)

    def allocate_as_planned(self, call: Call, plan: _Plan) -> None:
        if plan.cuda_index is None:
            return self.allocate(call)
        for name, shape, strides, dtype in plan.results:
            setattr(call, name, raw_gpu_empty(shape, strides, dtype))

    def _trace(self, call: Call, backend: str | None) -> None:
        self.allocate(call)
        self._library_op(call, backend)

    def run_part(self, call: Call, backend: str | None, composite: str) -> None:
        """Runs a call as a part of the op named `composite`."""
        self._run_eagerly(call, backend, traceable=False, composite=composite)

    def _run_eagerly(
        self, call: Call, backend: str | None, *, traceable: bool = True, composite: str | None = None
    ) -> None:
        """Checks and selection take longer than a launch too, so a call like an earlier one follows its plan."""
        if is_autocast_on():  # it would round a backend's products, and it refuses to join the other 16-bit type
            with autocast_off():
                return self._run_eagerly(call, backend, traceable=traceable, composite=composite)
        try:
            key: Any = (self, backend, composite, scoped.get(), torch.is_grad_enabled(), self._signature.of(call))
            plan = plans.get(key)
        except (AttributeError, TypeError):
            key = plan = None
        if plan is not None and (plan.cuda_index is None or plan.cuda_index == current_gpu()):
            for name, value in plan.resolved:
                setattr(call, name, value)
            self.allocate_as_planned(call, plan)
            plan.kernel(call)
            return

        given = self._signature.values(call)
        main = self.check(call)
        if traceable and (type(main) not in _PLAIN_TENSORS or main.is_meta):
            self._trace(call, backend)
            return
        checked = self._signature.values(call)
        kernel = self.run(call, backend, main.device, composite)
        if key is not None and kernel is not None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[key] = self._plan(call, given, checked, kernel, main)

    def _plan(self, call: Call, given: Sequence[Any], checked: Sequence[Any], kernel: Kernel, main: Tensor) -> _Plan:
        """From the record's values as they were given and checked, and as they are now that it has run."""
        fields = list(zip(self._signature.names, given, checked, self._signature.values(call), strict=True))
        made = [(name, now) for name, _, before, now in fields if before is None and now is not None]
        return _Plan(
            kernel,
            resolved=tuple((name, new) for name, old, new, _ in fields if old is not new),
            results=tuple((name, tuple(now.shape), now.stride(), now.dtype) for name, now in made),
            cuda_index=main.device.index if main.is_cuda else None,
        )

    def run(self, call: Any, backend: str | None, device: torch.device, composite: str | None = None) -> Kernel | None:
        """Runs a checked call, perhaps as a part of the op named `composite`.

        Returns what does the same to a call with this signature and its results allocated, if one backend can.
        """
        hardware = probe(device)
        if hardware.device_type == "cuda" and device.index != current_gpu():
            with torch.cuda.device(device):
                return self.run(call, backend, device, composite)
        kernel = select(self.combination(call, hardware), backend, self.parts, composite)
        given = getattr(call, "out", None)
        staged = given is not None and given.stride(-1) != 1 and not given.is_contiguous()
        if staged:
            call.out = None
        self.allocate(call)
        empty = self.is_empty(call)
        if not empty:
            conversions = self._convert(call, kernel)
            if kernel is None:
                self.compose(call, backend)
            else:
                if isinstance(kernel, Prepared):
                    kernel = kernel.prepare(call)
                kernel(call)
                kernel = _in_turn(*conversions, kernel) if conversions else kernel
        if given is not None and staged:
            call.out = given.copy_(call.out)
        return None if empty or staged else kernel

    def _convert(self, call: Call, kernel: Kernel | None) -> list[Kernel]:
        """Brings the inputs into the promised form. Returns the steps that had work to do."""
        steps: list[Kernel] = []
        if isinstance(kernel, Prepared) and kernel.prepare_narrow and not self.keeps_int64:
            steps += narrowings(call, kernel.prepare_narrow)
        for step in steps:
            step(call)
        before = self._signature.values(call)
        self.normalize(call)
        return steps + [self.normalize] * any(map(is_not, before, self._signature.values(call)))

    def _run_registered(self, call: Call, backend: str | None) -> None:
        with torch.no_grad():
            self._run_eagerly(call, backend, traceable=False)


def _in_turn(*steps: Kernel) -> Kernel:
    def run(call: Any) -> None:
        for step in steps:
            step(call)

    return run


def cache_traits(cache: PagedCache, batch: Batch | None = None) -> CacheTraits:
    addressing = "slots" if batch is None else "packed" if batch.block_table is None else "paged"
    layout = (cache._alignment, cache._packing, addressing, cache._page_stride)
    return CacheTraits(cache.format, cache.dim, cache.page_size, *layout)


def size_class(num_rows: int) -> str:
    return "few" if num_rows <= 16 else "some" if num_rows <= 512 else "many"


def rows_per_request(batch: Batch | None, num_rows: int) -> int:
    if batch is None or batch.cu_seqlens_q is not None or num_rows == 0:
        return 0
    return min(num_rows // batch.num_requests, 32)


def is_plain_causal(batch: Batch | None) -> bool:
    return batch is not None and batch.is_causal and batch.compress_ratio == 1
