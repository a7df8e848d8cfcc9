"""Times a list of calls: as one CUDA graph on a cold L2, or eagerly by the host's clock."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sieveops.bench.inputs import COLD_BYTES

_SECONDS_A_ROUND = 0.01
_MAX_REPLAYS = 7

Calls = Sequence[Callable[[], Any]]


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


class Clock:
    """Eager calls. `results` holds what the latest replay returned."""

    def __init__(self, calls: Calls, device: torch.device, *, host_only: bool = False) -> None:
        self.results: list[Any] = []
        self._calls, self._device, self._host_only = calls, device, host_only
        self._replays = 0

    def replay(self, count: int) -> list[float]:
        """The seconds of each of `count` replays."""
        seconds = []
        for _ in range(count):
            self.results = []
            synchronize(self._device)
            start = time.perf_counter()
            self.results = [call() for call in self._calls]
            if not self._host_only:
                synchronize(self._device)
            seconds.append(time.perf_counter() - start)
        return seconds

    def warm_up(self) -> None:
        self._replays = max(1, min(int(_SECONDS_A_ROUND / self.replay(1)[0]), _MAX_REPLAYS))

    def microseconds(self) -> float:
        """One call's share of the median replay."""
        return statistics.median(self.replay(self._replays)) / len(self._calls) * 1e6


class GraphClock(Clock):
    def __init__(self, calls: Calls, device: torch.device) -> None:
        super().__init__(calls, device)
        self._graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also collect garbage and empty the allocator, which takes longer than the timing.
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(device)):
            self._graph.capture_begin()
            try:
                self.results = [call() for call in calls]
            finally:
                self._graph.capture_end()

    def replay(self, count: int) -> list[float]:
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        for start, end in events:
            _eviction_buffer(self._device).sum()
            start.record()
            self._graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _eviction_buffer(device: torch.device) -> torch.Tensor:
    """Reading it leaves L2 full of clean lines that no call needs."""
    return torch.zeros(COLD_BYTES // 4, device=device)
