"""One case on one backend: makes seeded inputs, runs calls in guarded memory and holds them against the oracle."""

import dataclasses
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from sieveops._conformance.buffers import GUARD_BYTES, Buffers, copy_of, storage_bytes, view_like
from sieveops._conformance.oracles.stored_bytes import copy_rows
from sieveops._conformance.verification import oracle_module
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.transforms import Norm, Rotary
from sieveops._ops.catalog import OPS
from sieveops._ops.explain import bind
from sieveops._torch_internals import pytree
from sieveops.conformance import compare, oracle
from sieveops.dispatch import Explanation, backends
from sieveops.ops import explain


class DeclinedError(Exception):
    """The backend does not serve one of a case's calls."""


class Call:
    """An op and its arguments, all by name."""

    def __init__(self, op: Callable[..., Any], **arguments: Any) -> None:
        self.op, self.arguments = op, arguments

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def but(self, **changes: Any) -> "Call":
        return Call(self.op, **{**self.arguments, **changes})

    @property
    def written(self) -> str | None:
        """The argument that the op changes in place, if that is its result."""
        return next(iter(OPS[self.op.__name__].record.written_inputs), None)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]

    def __str__(self) -> str:
        shown = (
            f"{name}={str(value.dtype)[6:]}{list(value.shape)}"
            if isinstance(value, Tensor)
            else f"{name}={value!r:.120}"
            for name, value in self.arguments.items()
            if value is not None and value is not False
        )
        return f"{self.op.__name__}({', '.join(shown)})"


class Trial:
    """Inputs are made on `home`, where the oracle works, and copied to `device` for each call.

    Under a sanitizer `home` is the CPU and buffers have no guards, so that it watches only the backend's kernels and
    sees every stray access.
    """

    def __init__(self, backend: str, device: torch.device, seed: str, *, is_sanitized: bool = False) -> None:
        self.backend, self.device = backend, device
        self.home = device if device.type == "cuda" and not is_sanitized else torch.device("cpu")
        self.guard_bytes = 0 if is_sanitized else GUARD_BYTES
        self.random = random.Random(seed)
        self._generator = torch.Generator(self.home).manual_seed(self.random.getrandbits(63))
        self.first_explanation: Explanation | None = None
        self.last_call = ""
        self._ran_on: set[str] = set()

    @property
    def has_invariant_logits(self) -> bool:
        """Whether one backend has run all calls so far, and declares `invariant_logits`. Two need not agree."""
        return len(self._ran_on) == 1 and all(backends()[name].invariant_logits for name in self._ran_on)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.home)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.home)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self.home).int()

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.home).int()

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.home)

    def ints(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.home)

    def floats(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.home)

    def full(self, value: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full(shape, value, device=self.home).to(dtype)

    def among(self, choices: Sequence[float] | Tensor, *shape: int) -> Tensor:
        pool = torch.as_tensor(choices, device=self.home)
        return pool[self.integers(0, len(pool), *shape)]

    def check(self, call: Call, *, style: str = "plain", rows: oracle.Rows = None) -> Any:
        """Runs a call and holds its results, or those of some `rows`, against the oracle. Returns them."""
        result = self.run(call, style=style)
        verifier_of(call, rows)(result)
        return result

    def check_unguarded(self, call: Call, rows: oracle.Rows = None) -> Any:
        """`check` for tensors of gigabytes. The results stay on the device."""
        result = self.launch(self.move(call))
        compare.verify(call.op, result, rows=rows, **call.arguments)
        return result

    def run(self, call: Call, *, style: str = "plain") -> Any:
        """Runs a call with guards and poisoned results. Returns those on `home`; for an op that writes, a copy."""
        buffers = Buffers(self.home, self.device, self.guard_bytes)
        placed = self.place(call, style, buffers)
        takes_out = style != "plain" and "out" in inspect.signature(call.op).parameters
        if takes_out:
            placed = placed.but(out=buffers.output("out", _unwritten_result(placed), style))
        self.admit(placed)
        with _poisoned_results(call.op.__name__, buffers):
            result = self.launch(placed)
        buffers.check()
        if takes_out and results_of(result)[0] is not placed["out"]:
            raise compare.Mismatch("the tensor given as out= was not returned")
        if call.written in buffers.caches:
            cache = call[call.written]
            planes = map(view_like, (raw.to(self.home) for raw in buffers.caches[call.written]), cache.planes)
            return PagedCache(cache.format, *planes, page_size=cache.page_size)
        if call.written:
            result = placed[call.written]
        return pytree.tree_map(lambda tensor: tensor.to(self.home), result)

    def place(self, call: Call, style: str = "plain", buffers: Buffers | None = None) -> Call:
        """The call with its own copy of every tensor, on the device."""
        memory = buffers or Buffers(self.home, self.device, self.guard_bytes)

        def placed(name: str, value: Any) -> Any:
            if isinstance(value, PagedCache):
                return memory.cache(name, value, is_written=name == call.written)
            if name == call.written:  # it cannot be converted, so its columns must stay adjacent
                return memory.output(name, value, "padded" if style in ("transposed", "stepped") else style).copy_(
                    value
                )
            if isinstance(value, (Tensor, Batch, Norm, Rotary, list)):
                return pytree.tree_map(lambda tensor: memory.input(name, tensor, style), value)
            return value

        return Call(call.op, **{name: placed(name, value) for name, value in call.arguments.items()})

    def move(self, call: Call) -> Call:
        """An admitted call on the device, with no guards and no needless copy: for tensors of gigabytes."""
        moved = Call(call.op, **pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self.device), call.arguments))
        return self.admit(moved)

    def admit(self, placed: Call) -> Call:
        """Returns a call that is on the device, or raises `DeclinedError` with the backend's reasons."""
        self.last_call = str(placed)
        explanation = explain(placed.op, **placed.arguments, backend=self.backend)
        self.first_explanation = self.first_explanation or explanation
        if explanation.backend is None:
            raise DeclinedError(*objections_of(self.backend, explanation))
        self._ran_on.add(explanation.backend.partition("+")[0])  # a composite's first part gives the logits
        return placed

    def launch(self, placed: Call) -> Any:
        return placed.op(**placed.arguments, backend=self.backend)


def verifier_of(call: Call, rows: oracle.Rows = None) -> Callable[[Any], object]:
    """What holds the results of `Trial.run` against the oracle."""
    if call.written is None:
        return compare.verifier(call.op, rows=rows, **call.arguments)
    name, before = call.op.__name__, call[call.written]
    expected = copy_of(before) if isinstance(before, PagedCache) else before.clone()
    getattr(oracle_module(name), name)(**call.but(**{call.written: expected}).arguments)
    if isinstance(expected, PagedCache):
        return lambda written: _verify_store(call, written, expected)
    return lambda written: compare.same_bits(written, expected)


def _verify_store(call: Call, written: PagedCache, expected: PagedCache) -> None:
    """Rows that were transformed may round another way than the oracle's. No other byte may differ."""
    if any(call.arguments.get(step) for step in ("norm", "rotary", "hadamard")):
        compare.stored(**call.but(cache=written).arguments)
        copy_rows(expected, written, call["slots"])
    same_memory(written, expected)


def objections_of(backend: str, explanation: Explanation) -> list[str]:
    """A backend's reasons to decline, or those of every backend of a family."""
    named = [each for each in explanation.candidates if each.name == backend]
    family = [each for each in explanation.candidates if each.name.startswith(backend)]
    refusers = [each for each in named or family or explanation.candidates if not each.supported]
    return list(dict.fromkeys(reason for each in refusers for reason in each.reasons))


def results_of(result: Any) -> tuple[Tensor, ...]:
    """An op's results, or a written cache's planes."""
    return tuple(pytree.tree_leaves(result))


def same_results(got: Any, want: Any, name: str) -> None:
    for index, pair in enumerate(zip(results_of(got), results_of(want), strict=True)):
        compare.same_bits(*pair, f"result {index} {name}")


def same_memory(got: PagedCache, want: PagedCache) -> None:
    for index, (ours, theirs) in enumerate(zip(got.planes, want.planes, strict=True)):
        compare.same_bits(ours, theirs, f"plane {index}")
        compare.same_bits(storage_bytes(ours), storage_bytes(theirs), f"the memory around plane {index}")


def _unwritten_result(call: Call) -> Tensor:
    """What the op would allocate for its first result."""
    contract, record = bind(call.op, (), call.arguments)
    contract.check(record)
    contract.allocate(record)
    return record.out


@contextmanager
def _poisoned_results(op: str, buffers: Buffers) -> Iterator[None]:
    """The results that an op allocates itself get poison and guards too."""

    def poisoning(allocate: Callable[..., None]) -> Callable[..., None]:
        def allocate_poisoned(record: Any, *plan: Any) -> None:
            missing = [field.name for field in dataclasses.fields(record) if getattr(record, field.name) is None]
            allocate(record, *plan)
            for name in missing:
                if getattr(record, name) is not None:
                    setattr(record, name, buffers.output(name, getattr(record, name), "plain"))

        return allocate_poisoned

    methods: dict[str, Any] = {name: poisoning(getattr(OPS[op], name)) for name in ("allocate", "allocate_as_planned")}
    with mock.patch.multiple(OPS[op], **methods):
        yield
