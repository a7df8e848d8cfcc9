"""Times contenders side by side on one case. Kernel writers can use it for variants of their own call:

trial = Trial.named("attention-h16-b32", {"wide": lambda x: wide_kernel(x.q, x.cache, x.slots, x.scale)})
print(trial.run())
"""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import sieveops as so
from sieveops.bench.case import AUTO, Case
from sieveops.bench.clock import Clock, GraphClock
from sieveops.bench.contender import Contender, from_function, ours
from sieveops.bench.inputs import Inputs, Pools, make_inputs
from sieveops.bench.peers import find_peers
from sieveops.bench.suites import SUITES, select_cases
from sieveops.conformance import compare, oracle

_ROUNDS = 3
_CHECKED_ROWS = 4
_CAPTURE_SECONDS = 0.25
_HOST_CALLS = 32  # few enough that the launch queue never fills


@dataclass
class Timing:
    """A wrong result has both a time and an error. `scratch_bytes` is a call's peak memory beyond its results."""

    microseconds: float | None = None
    error: str | None = None
    scratch_bytes: int | None = None


def rivals_of(case: Case, backend: str, device: torch.device) -> dict[str, tuple[Contender, Case]]:
    """What a backend is timed against, by name, each with the form in which it takes the work."""
    if baseline := case.baseline:
        forced = baseline.forced_backend(AUTO if baseline.backend == AUTO else backend)
        return {f"{forced or 'ours'} {baseline.label}": (ours(forced), baseline)}
    peers = find_peers(case) if device.type == "cuda" else {}
    return {name: (contender, case) for name, contender in peers.items()}


class Trial:
    """Making one builds the inputs. `add` compiles and captures, and only `time` needs the GPU to itself.

    A contender that raises or is wrong gets an error, and the others go on.
    """

    def __init__(self, case: Case, pools: Pools) -> None:
        self.case, self.device = case, pools.device
        self._pools, self._inputs = pools, {case: make_inputs(case, pools)}
        self.inputs = self._inputs[case]
        self.timings: dict[str, Timing] = {}
        self._clocks: dict[str, tuple[Contender, Clock, list[Inputs]]] = {}
        self._rivals: list[str] = []

    @classmethod
    def named(
        cls, row: str | Case, variants: Mapping[str, Callable[[Inputs], Any]] | None = None, *, peer: bool = True
    ) -> "Trial":
        """A row of any suite on the current GPU, with our ops as they are selected if there are no `variants`."""
        case = row if isinstance(row, Case) else select_cases(list(SUITES), [row])[0]
        trial = cls(case, _shared_pools(torch.cuda.current_device()))
        if variants is None:
            trial.add("ours", ours(case.forced_backend(AUTO)))
        for name, function in (variants or {}).items():
            trial.add(name, from_function(function))
        if peer:
            trial.add_rivals(AUTO)
        return trial

    def add(self, name: str, contender: Contender, form: Case | None = None) -> None:
        """With a `form`, the contender gets inputs of its own."""
        self.timings[name], form = Timing(), form or self.case
        with self._recording_failure(name):
            if form not in self._inputs:
                self._inputs[form] = make_inputs(form, self._pools)
            inputs = self._inputs[form]
            self._clocks[name] = (contender, self._make_clock(contender, inputs, self.timings[name]), inputs)

    def add_rivals(self, backend: str) -> list[str]:
        """Adds what this backend is timed against, and returns the names."""
        rivals = rivals_of(self.case, backend, self.device)
        for name, (contender, form) in rivals.items():
            if name not in self.timings:
                self.add(name, contender, form)
                self._rivals.append(name)
        return list(rivals)

    def fastest(self, names: Iterable[str]) -> str | None:
        """One that failed is chosen only if all did."""
        timings = {name: self.timings[name] for name in names}
        ranks = {name: (bool(each.error), each.microseconds or math.inf) for name, each in timings.items()}
        return min(ranks, key=ranks.__getitem__, default=None)

    def time(self) -> "Trial":
        """Interleaves the contenders, and takes each one's median round."""
        rounds: dict[str, list[float]] = {name: [] for name in self._clocks}
        for index in range(_ROUNDS + 1):
            for name, (_, clock, _) in list(self._clocks.items()):
                with self._recording_failure(name):
                    if index == 0:
                        clock.warm_up()
                    else:
                        rounds[name].append(clock.microseconds())
        for name in self._clocks:
            self.timings[name].microseconds = statistics.median(rounds[name])
        return self

    def check(self) -> "Trial":
        """Holds some rows of the last timed replay's first and last calls against the oracle."""
        for name, (contender, clock, sets) in list(self._clocks.items()):
            with self._recording_failure(name):
                for index in {0, len(clock.results) - 1}:
                    inputs = sets[index]
                    _verify(inputs, contender.convert(inputs, clock.results[index]), contender.any_ties)
        return self

    def run(self) -> "Trial":
        return self.time().check()

    def __str__(self) -> str:
        peer = self.timings.get(self.fastest(self._rivals) or "", Timing()).microseconds
        cells = []
        for name, timing in self.timings.items():
            cell = name if timing.microseconds is None else f"{name} {timing.microseconds:.1f}"
            if peer and timing.microseconds and name not in self._rivals:
                cell += f" ({peer / timing.microseconds:.2f}x)"
            cells.append(f"{cell} FAILED {timing.error}" if timing.error else cell)
        return f"{self.case.name}: {' | '.join(cells)}"

    def _make_clock(self, contender: Contender, inputs: list[Inputs], timing: Timing) -> Clock:
        first = contender.bind(inputs[0])
        first()  # compiles
        if self.device.type != "cuda":
            return Clock([first, *map(contender.bind, inputs[1:])], self.device)
        torch.cuda.reset_peak_memory_stats()
        probe = Clock([first], self.device, host_only=True)
        (host_seconds,) = probe.replay(1)
        timing.scratch_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del probe
        # A call made of hundreds of launches is slow to capture, and needs no company to hide a graph's own launch.
        count = _HOST_CALLS if self.case.is_on_host else max(int(_CAPTURE_SECONDS / host_seconds), 2)
        calls = [first, *map(contender.bind, inputs[1:count])]
        return Clock(calls, self.device, host_only=True) if self.case.is_on_host else GraphClock(calls, self.device)

    @contextmanager
    def _recording_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.timings[name].error = describe_error(error)
            self._clocks.pop(name, None)


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@functools.cache
def _shared_pools(device_index: int) -> Pools:
    return Pools(torch.device("cuda", device_index))


def _verify(x: Inputs, result: Any, any_ties: bool) -> None:
    case = x.case
    rows = sorted({(case.rows - 1) * index // (_CHECKED_ROWS - 1) for index in range(_CHECKED_ROWS)})
    scoring = (x.index_q, x.weights, x.index_cache, x.batch)
    if case.op == "logits":
        compare.verify(so.indexer_logits, result, *scoring, clean=False, rows=rows)
    elif case.op == "topk" and any_ties:
        picks, scores = result[rows].long(), x.scores[rows]
        want = oracle.topk(x.scores, case.k, lengths=x.lengths, rows=rows)[1]
        is_new = picks > torch.nn.functional.pad(picks[:, :-1], (1, 0), value=-1)
        got = scores.gather(1, picks.clamp(0, scores.shape[1] - 1)).where(is_new, -torch.inf)
        compare.exact(got.sort().values, want.sort().values, "the chosen scores")
    elif case.op == "topk":
        compare.verify(so.topk, result, x.scores, case.k, lengths=x.lengths, rows=rows)
    elif case.op == "indexer_topk":
        compare.verify(so.indexer_topk, result, *scoring, case.k, within=x.blocks, rows=rows)
    elif case.op == "attention":
        compare.verify(so.sparse_attention, result, x.q, x.cache, scale=x.scale, rows=rows, **x.picks)
    elif case.op == "layer":
        x.layer.verify(result, rows)
    elif case.trains:
        x.training.verify(result, rows)
    elif case.op == "quantize_query":
        quantized, weights = result[0].view(torch.uint8)[rows].view(result[0].dtype), result[1][rows]
        compare.verify(so.quantize_query, (quantized, weights), x.index_q[rows], x.weights[rows])
    elif case.op == "selection":
        if not callable(result):
            raise compare.Mismatch(f"selection gave {result!r}, not a backend's function")
    else:
        positions, out = result
        compare.verify(so.indexer_topk, positions, *scoring, case.k, rows=rows)
        compare.verify(so.sparse_attention, out, x.q, scale=x.scale, rows=rows, **x.keys_at(positions))
