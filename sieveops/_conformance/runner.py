"""Runs a case on backends, and says what came of it."""

import time
import traceback
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sieveops._ascend_setup import load_torch_npu
from sieveops._conformance.case import Case
from sieveops._conformance.trial import Call, DeclinedError, Trial, verifier_of
from sieveops.conformance.compare import Mismatch
from sieveops.dispatch import Explanation


@dataclass(frozen=True)
class Outcome:
    """`details` holds a failure's message and call, or the reasons for declining."""

    case: str
    op: str
    backend: str
    status: Literal["passed", "failed", "declined"]
    details: tuple[str, ...] = ()
    seconds: float = 0.0


@dataclass
class _Shared:
    """What one backend's run of a case leaves for the next: who declines it, its inputs and the oracle's answer."""

    case: str
    explanation: Explanation | None = None
    call: Call | None = None
    verify: Callable[[Any], object] | None = None


class Runner:
    def __init__(self, device: str, seed: int = 0, *, is_sanitized: bool = False) -> None:
        self.device, self.seed, self.is_sanitized = device, seed, is_sanitized
        self._shared = _Shared("")

    def load_device(self) -> torch.device:
        """The device with its index, made current if it is a GPU."""
        if self.device.startswith("npu"):
            load_torch_npu()
        device = torch.empty(0, device=self.device).device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def run_all(self, cases: Sequence[Case], backends: Sequence[str]) -> Generator[Outcome, None, None]:
        return (self.run(case, backend) for case in cases for backend in backends)

    def run(self, case: Case, backend: str) -> Outcome:
        if self._shared.case != case.name:
            self.forget_case(case.name)
        if reasons := self._known_objections(backend):
            return Outcome(case.name, case.op, backend, "declined", reasons)
        device = self.load_device()
        trial = Trial(backend, device, f"{self.seed}/{case.name}", is_sanitized=self.is_sanitized)
        started = time.perf_counter()
        status: Literal["passed", "failed", "declined"] = "failed"
        try:
            self._run_body(case, trial)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            status, details = "passed", []
        except DeclinedError as error:
            status, details = "declined", list(error.args)
        except Mismatch as error:
            details = [str(error), trial.last_call]
        except Exception as error:
            details = [_summary(error), trial.last_call]
        self._shared.explanation = self._shared.explanation or trial.first_explanation
        return Outcome(case.name, case.op, backend, status, tuple(details), time.perf_counter() - started)

    def is_healthy(self) -> bool:
        """A kernel's fault or a botched graph capture spoils every later use of the device in this process."""
        try:
            return bool(torch.rand(1, device=self.device).item() < 1)
        except Exception:
            return False

    def forget_case(self, next_case: str = "") -> None:
        """Frees the last case's inputs."""
        self._shared = _Shared(next_case)

    def _run_body(self, case: Case, trial: Trial) -> None:
        shared = self._shared
        shared.call = shared.call or case.body(trial)
        if shared.call:
            result = trial.run(shared.call)
            shared.verify = shared.verify or verifier_of(shared.call)
            shared.verify(result)

    def _known_objections(self, backend: str) -> tuple[str, ...]:
        """A case's first call tells who will decline it, which saves building its inputs again."""
        explanation = self._shared.explanation
        candidates = explanation.candidates if explanation else ()
        return next((each.reasons for each in candidates if each.name == backend and not each.supported), ())


def _summary(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = " < ".join(f"{'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno}" for frame in reversed(frames))
    message = str(error).strip()
    if len(message) > 1200:
        message = f"{message[:600]} ... {message[-600:]}"
    return f"{type(error).__name__} at {places}: {message}"
