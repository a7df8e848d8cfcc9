"""Watches what reaches CANN from torch_npu's own kernels, over the `traced` libraries that `cann_stubs` builds.

Nothing computes here. That is sound because no op may read a value on the host, which is one of the faults looked for.
The limits are from the sources of CANN's ops-math and ops-nn, less those that depend on a tensor's size.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import sieveops
from tests.backends.ascend.simulator import cann_stubs

IS_ON = "traced" in os.environ.get("LD_LIBRARY_PATH", "")
_PACKAGE = Path(sieveops.__file__).parent
_UNEVEN = "indices of several shapes"
_DTYPES = {
    **dict(enumerate(("fp32", "fp16", "int8", "int32", "uint8"))),
    **{6: "int16", 9: "int64", 11: "fp64", 12: "bool", 27: "bf16", 36: "e4m3", cann_stubs.UNEVEN_LIST: _UNEVEN},
}
_FLOATS = {"fp32", "fp16", "bf16"}
_ANY = set(_DTYPES.values())
_HOST_EVENTS = {
    "copy": "copies between the host and the device",
    "wait": "waits for the device",
    "compile": "has no prebuilt kernel, so it is compiled for each shape",
}


class Limit(NamedTuple):
    """The dtypes of one tensor argument that CANN refuses, and those that it runs on the AI CPU."""

    refused: Set[str] = frozenset()
    slow_on_a2_and_a3: Set[str] = frozenset()
    slow_on_a5: Set[str] = frozenset()
    argument: int = 0


# By a pattern for the kernel's name, less "aclnn" and "Inplace".
LIMITS = {
    "MaskedFill.*": Limit({"uint8", "int16"}, {"int64"}),
    "SearchSorted.*|Cummax|LeftShift.*": Limit(slow_on_a2_and_a3=_ANY, slow_on_a5=_ANY),
    "RightShift.*": Limit(slow_on_a2_and_a3=_ANY),
    "Sort|Argsort|Topk.*": Limit(slow_on_a2_and_a3=_ANY - _FLOATS),
    "Cumsum.*": Limit(slow_on_a2_and_a3=_ANY - _FLOATS - {"int32"}, argument=1),
    "FloorDivides?|DivMods?": Limit(slow_on_a2_and_a3={"int64"}),
    "Gather": Limit(slow_on_a2_and_a3={"bool"}),
    "BitwiseAnd.*": Limit(slow_on_a2_and_a3={"int8", "uint8"}, slow_on_a5={"int8", "uint8"}),
    "Index": Limit(slow_on_a2_and_a3={_UNEVEN}, slow_on_a5={_UNEVEN}, argument=1),
}

# What may run on the AI CPU, by kernel and function, and why.
EXCUSED = {
    (
        "Cumsum",
        "_dcp/gather.py:_running_total",
    ): "one number a request, in prefill, where int32 could overflow",
}


class Fault(NamedTuple):
    place: str
    line: int
    what: str


def _place() -> tuple[str, int]:
    """The innermost function of sieveops on the stack, and its line."""
    frame = sys._getframe()
    while frame and _PACKAGE not in Path(frame.f_code.co_filename).parents:
        frame = frame.f_back
    if frame is None:
        return "outside sieveops", 0
    return f"{Path(frame.f_code.co_filename).relative_to(_PACKAGE)}:{frame.f_code.co_name}", frame.f_lineno


class Trace:
    def __init__(self, chip: str) -> None:
        self._is_a5 = chip == "a5"
        self.kernels: set[str] = set()
        self.faults: set[Fault] = set()
        self.excused: set[tuple[str, str]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int))(self._observe)
        observer = ctypes.c_void_p.in_dll(ctypes.CDLL("libascendcl.so"), "observer")
        observer.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield
        finally:
            observer.value = None

    def _observe(self, event: bytes, codes) -> None:
        name = event.decode().removeprefix("aclnn").removeprefix("Inplace")
        if name in _HOST_EVENTS:
            self._blame(_HOST_EVENTS[name])
            return
        self.kernels.add(name)
        dtypes = [_DTYPES.get(code, str(code)) for code in codes[: cann_stubs.TRACED_ARGUMENTS] if code >= 0]
        for lacking in {"fp64"} if self._is_a5 else {"fp64", "e4m3"}:
            if lacking in dtypes:
                self._blame(f"CANN refuses {lacking} in {name}")
        for limit in (limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)):
            dtype = dtypes[limit.argument]
            if dtype in limit.refused:
                self._blame(f"CANN refuses {dtype} in {name}")
            elif dtype in (limit.slow_on_a5 if self._is_a5 else limit.slow_on_a2_and_a3):
                if (use := (name, _place()[0])) in EXCUSED:
                    self.excused.add(use)
                else:
                    self._blame(f"{name} of {dtype} runs on the AI CPU")

    def _blame(self, what: str) -> None:
        fault = Fault(*_place(), what)
        if not fault.place.startswith("_conformance/"):  # which poisons an op's results from inside the op
            self.faults.add(fault)
