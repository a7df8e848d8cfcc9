"""Runs cases in worker processes, so that a crash, a spoiled CUDA context or a hang costs one case."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from sieveops._conformance.case import Case
from sieveops._conformance.cases import all_cases
from sieveops._conformance.environment import describe_environment
from sieveops._conformance.runner import Outcome, Runner

_JOBS_PER_HEAVY_CASE = 4
_MAX_IDLE_GPU_BYTES = 1 << 30
Task = tuple[Case, list[str]]


class Pool:
    """Forks its workers where it can, since they then start at once and keep the plugins registered by hand."""

    def __init__(self, runner: Runner, jobs: int, timeout: float) -> None:
        self._runner, self._jobs, self._timeout = runner, jobs, timeout
        self._workers: list[_Worker] = []
        self._context: Any = None

    def describe_environment(self) -> dict[str, Any]:
        """Asks a child, because a process that has touched CUDA cannot fork one that uses it."""
        methods = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]
        for method in methods:
            self._context = multiprocessing.get_context(method)
            worker = _Worker(self._context, self._runner)
            worker.pipe.send(None)
            answer = worker.receive() if worker.pipe.poll(self._timeout) else None
            if isinstance(answer, dict):
                self._workers.append(worker)
                return answer
            worker.stop()
        raise ValueError(answer or f"no worker process could start on {self._runner.device}")

    def run_all(self, cases: Sequence[Case], backends: Sequence[str]) -> Generator[Outcome, None, None]:
        pending: deque[Task] = deque((case, list(backends)) for case in cases)
        try:
            while self._hand_out(pending):
                busy = [worker for worker in self._workers if worker.task]
                ready = wait([worker.pipe for worker in busy], 1)
                for worker in busy:
                    if worker.pipe in ready or time.monotonic() - worker.heard_at > self._timeout:
                        yield self._collect(worker, worker.pipe in ready, pending)
        finally:
            self.close()

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        while self._workers:
            self._workers.pop().stop()

    @property
    def running(self) -> list[str]:
        return [f"{worker.task[0].name} on {worker.task[1][0]}" for worker in self._workers if worker.task]

    def _hand_out(self, pending: deque[Task]) -> bool:
        """Returns whether any work is under way."""
        while len(tasks := [worker.task for worker in self._workers if worker.task]) < self._jobs:
            has_room = sum(case.is_heavy for case, _ in tasks) <= self._jobs // _JOBS_PER_HEAVY_CASE
            task = next((task for task in pending if has_room or not task[0].is_heavy), None)
            if task is None:
                break
            pending.remove(task)
            if len(tasks) == len(self._workers):
                self._workers.append(_Worker(self._context, self._runner))
            next(worker for worker in self._workers if not worker.task).begin(task)
        return bool(tasks)

    def _collect(self, worker: "_Worker", has_spoken: bool, pending: deque[Task]) -> Outcome:
        assert worker.task
        case, backends = worker.task
        backend, answer = backends.pop(0), worker.receive() if has_spoken else None
        outcome, is_healthy = answer or (None, False)
        if not backends:
            worker.task = None
        if not is_healthy:
            worker.stop()
            self._workers.remove(worker)
            if backends:
                pending.appendleft((case, backends))
        if outcome:
            return outcome
        cause = f"the process died with status {worker.process.exitcode}"
        return Outcome(
            case.name, case.op, backend, "failed", (cause if has_spoken else f"hung for {self._timeout:g} s",)
        )


class _Worker:
    def __init__(self, context: Any, runner: Runner) -> None:
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.pipe, runner), daemon=True)
        self.process.start()
        theirs.close()
        self.task: Task | None = None
        self.heard_at = time.monotonic()

    def begin(self, task: Task) -> None:
        self.task, self.heard_at = task, time.monotonic()
        self.pipe.send((task[0].name, task[1]))

    def receive(self) -> Any:
        self.heard_at = time.monotonic()
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join(10)
        self.pipe.close()


def _serve(pipe: Connection, parents_end: Connection, runner: Runner) -> None:
    parents_end.close()  # so that the parent's death ends this process too
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    cases = {case.name: case for case in all_cases()}
    while True:
        try:
            task = pipe.recv()
        except (EOFError, OSError):
            return
        if task is None:
            try:
                pipe.send(describe_environment(runner))
            except Exception as error:
                pipe.send(str(error))
            continue
        for backend in task[1]:
            outcome = runner.run(cases[task[0]], backend)
            is_healthy = outcome.status != "failed" or runner.is_healthy()
            pipe.send((outcome, is_healthy))
            if not is_healthy:
                return
        runner.forget_case()
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _MAX_IDLE_GPU_BYTES:
            torch.cuda.empty_cache()
