"""Prepares an op's launches once for a signature, by recording them, so that a repeat only fills in addresses.

An op's function may depend on shapes, strides, scalars and 16-byte alignment, and must launch through the device that
it is given. If it computes with PyTorch, frees scratch on the way, or passes a tensor that is not the call's, it is
not recorded, and runs whole each time.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sieveops._data.cache import PagedCache
from sieveops._torch_internals import current_raw_stream
from sieveops.backends.triton.lib import internals
from sieveops.backends.triton.lib.launch import Device, Launch, device_for
from sieveops.backends.triton.lib.shapes import VECTOR_ALIGNMENT

_MOST_RECORDINGS = 16  # of one signature, for different alignments
_SCRATCH_ALIGNMENT = 256
_ALLOCATORS = ("empty", "new_empty", "empty_like")

OpFunction = Callable[[Any, Device], None]


def prepare(function: OpFunction, call: Any) -> Callable[[Any], None]:
    """What runs any call with this one's signature."""
    device = device_for(call.device)
    if internals.IS_INTERPRETING:
        return lambda call: function(call, device)
    return Replayer(function, call, device)


class Replayer:
    def __init__(self, function: OpFunction, call: Any, device: Device) -> None:
        self._function, self._device, self._place = function, device, call.device
        paths = list(_tensor_paths(call))
        self._tensors_of = attrgetter(*paths) if len(paths) > 1 else lambda call: (attrgetter(*paths)(call),)
        self._recordings: dict[tuple[int, ...], _Recording | None] = {}

    def __call__(self, call: Any) -> None:
        tensors = self._tensors_of(call)
        addresses = [tensor.data_ptr() for tensor in tensors]
        alignments = tuple([address % VECTOR_ALIGNMENT for address in addresses])
        recording = self._recordings.get(alignments)
        if recording is not None and recording.suits(addresses):
            recording.replay(addresses, self._place)
        elif recording is None and (alignments in self._recordings or len(self._recordings) >= _MOST_RECORDINGS):
            self._function(call, self._device)
        else:
            with _Watcher(tensors) as watcher:
                recorder = _Recorder(self._device, watcher)
                self._function(call, recorder)
            self._recordings[alignments] = recorder.finish()


def _tensor_paths(call: Any) -> Iterator[str]:
    """The attributes that lead to a call's tensors, such as "batch.lengths"."""
    for field in dataclasses.fields(call):
        path, value = field.name, getattr(call, field.name)
        if isinstance(value, Tensor):
            yield path
            continue
        if isinstance(value, PagedCache):
            path, members = f"{path}.fields", value.fields._asdict()
        else:
            members = getattr(value, "__dict__", {})
        yield from (f"{path}.{name}" for name, member in members.items() if isinstance(member, Tensor))


class _Watcher(TorchFunctionMode):
    """Follows each view to its origin: one of the call's tensors, by number, or after those the scratch.

    Attributes:
        origins: a tensor's origin, and the address that this stands for.
        twins: the numbers of the call's tensors that are one object, and so cannot be told apart.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()
        self.twins: list[tuple[int, int]] = []
        for number, tensor in enumerate(tensors):
            first, _ = self.origins.setdefault(tensor, (number, tensor.data_ptr()))
            if first != number:
                self.twins.append((first, number))
        self.num_tensors, self.scratch_bytes = len(tensors), 0
        self.is_repeatable, self.is_paused = True, False
        self._scratch: list[weakref.ref[Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.is_paused:
            self._follow(func.__name__, args[0] if args else None, kwargs or {}, result)
        return result

    def _follow(self, name: str, subject: Any, keywords: dict[str, Any], result: Any) -> None:
        if not isinstance(result, Tensor):
            has_tensors = isinstance(result, (tuple, list)) and any(isinstance(each, Tensor) for each in result)
            self.is_repeatable &= not has_tensors and name not in ("__setitem__", "item", "tolist", "__bool__")
        elif name in _ALLOCATORS:
            self._add_scratch(result)
        elif (
            "out" in keywords
            or (result is subject and name.endswith("_"))
            or not isinstance(subject, Tensor)
            or result.untyped_storage() is not subject.untyped_storage()
        ):
            self.is_repeatable = False
        elif subject in self.origins:
            self.origins[result] = self.origins[subject]

    def _add_scratch(self, tensor: Tensor) -> None:
        self.is_repeatable &= all(storage() is not None for storage in self._scratch)
        if size := tensor.untyped_storage().nbytes():
            self._scratch.append(weakref.ref(tensor.untyped_storage()))
            self.origins[tensor] = (self.num_tensors, tensor.data_ptr() - self.scratch_bytes)
            self.scratch_bytes += size + -size % _SCRATCH_ALIGNMENT


class _Recorder(Device):
    """Runs launches on another device, and keeps them as steps that rebuild their arguments.

    The steps work on one list: the constants, then the pointers, then each step's result. A value's `(kind, index)`
    says where in those it is.
    """

    _CONSTANT, _POINTER, _BUILT = range(3)

    def __init__(self, device: Device, watcher: _Watcher) -> None:
        super().__init__(device.chip, device.multiprocessors, device.tuned)
        self._device, self._watcher = device, watcher
        self._constants: list[Any] = []
        self._pointers: list[tuple[int, int]] = []
        self._steps: list[tuple[Any, list[tuple[int, int]]]] = []
        self._launches: list[tuple[Any, tuple[int, int]]] = []

    def run(self, launch: Launch) -> None:
        self._watcher.is_paused = True
        launcher = internals.launcher_of(self._device.loaded(launch), launch.grid)
        self._launches.append((launcher, self._keep((*launch.arguments, *launch.constants))))
        self._device.run(launch)
        self._watcher.is_paused = False

    def _keep(self, value: Any) -> tuple[int, int]:
        if isinstance(value, tuple) and value:
            self._steps.append((tuple if len(value) == 1 else None, [self._keep(each) for each in value]))
            return self._BUILT, len(self._steps) - 1
        if isinstance(value, internals.TensorDescriptor):
            self._steps.append((internals.moved_descriptor(value), [self._keep(value.base)]))
            return self._BUILT, len(self._steps) - 1
        if isinstance(value, Tensor) and value.numel():
            self._watcher.is_repeatable &= value in self._watcher.origins
            origin, address = self._watcher.origins.get(value, (0, 0))
            self._pointers.append((origin, value.data_ptr() - address))
            return self._POINTER, len(self._pointers) - 1
        self._constants.append(0 if isinstance(value, Tensor) else value)
        return self._CONSTANT, len(self._constants) - 1

    def finish(self) -> "_Recording | None":
        if not self._watcher.is_repeatable:
            return None
        starts = (0, len(self._constants), len(self._constants) + len(self._pointers))
        steps = [_step(build, [starts[kind] + index for kind, index in parts]) for build, parts in self._steps]
        launches = [(launcher, starts[kind] + index) for launcher, (kind, index) in self._launches]
        watcher = self._watcher
        return _Recording(watcher.twins, watcher.scratch_bytes, self._constants, self._pointers, steps, launches)


def _step(build: Any, indices: list[int]) -> Callable[[list[Any]], Any]:
    if build is None:
        return itemgetter(*indices)
    (index,) = indices
    return (lambda values: (values[index],)) if build is tuple else lambda values: build(values[index])


@dataclasses.dataclass(frozen=True, slots=True)
class _Recording:
    twins: list[tuple[int, int]]
    scratch_bytes: int
    constants: list[Any]
    pointers: list[tuple[int, int]]  # each one's origin, and its bytes from there
    steps: list[Callable[[list[Any]], Any]]
    launches: list[tuple[Callable[[int, tuple[Any, ...]], None], int]]

    def suits(self, addresses: list[int]) -> bool:
        return not self.twins or all(addresses[first] == addresses[second] for first, second in self.twins)

    def replay(self, addresses: list[int], place: torch.device) -> None:
        if self.scratch_bytes:
            scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=place)
            addresses.append(scratch.data_ptr())
        values = self.constants + [addresses[origin] + offset for origin, offset in self.pointers]
        for step in self.steps:
            values.append(step(values))
        stream = current_raw_stream(place.index)
        for launch, arguments in self.launches:
            launch(stream, values[arguments])
