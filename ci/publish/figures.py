"""The generated parts of the docs, as Markdown."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ci.publish.results import Results
from sieveops.bench.case import Case
from sieveops.bench.plot import in_words
from sieveops.bench.record import Record
from sieveops.bench.report import Report, format_time
from sieveops.bench.suites import HEADLINE_CONTEXT, SUITES, TRAIN_FORWARD

_AGAINST_PEERS = ("decode", "prefill", "between")
_MOST_LOSSES_NAMED = 3
_NOT_MEASURED = "Not measured yet."
_CUDNN = "cuDNN, scaled"
_STATUSES = ("passed", "failed", "declined")


class Figures:
    """A block is made by the public method of its name, or else is the table of the suite of that name."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._by_name = {record.name: record for record in results.bench.records}

    def block(self, name: str) -> str:
        return getattr(self, name)() if hasattr(self, name) else self._markdown(self._rows([name]))

    def headline(self) -> str:
        def steps(heads: int) -> tuple[str, list[Record]]:
            rows = self._rows(["decode"], lambda case: _is_headline(case) and case.heads == heads)
            return f"a decode step over 40K tokens, {heads} heads, batch 1 to 128", rows

        def attention(picks: str) -> tuple[str, list[Record]]:
            rows = self._rows(["prefill"], lambda case: case.op == "attention" and case.picks == picks)
            return f"prefill attention, 8 to 128 heads, {picks} picks", rows

        groups = [
            *map(steps, (16, 128)),
            ("prefill `indexer_topk`, in 256 MiB", self._rows(["prefill"], lambda case: case.op == "indexer_topk")),
            *map(attention, ("shared", "independent")),
            ("a decode step on the Triton fallback", self._rows(["triton"], lambda case: case.op == "step")),
        ]
        table = _table(("on an H100", "speedup"), [(work, _span(work, rows)) for work, rows in groups], text=(0,))
        return f"{table}\n\n{self._caveats()}"

    def machine(self) -> str:
        machine = self._results.bench.machine
        peers = ", ".join(name if state == "loaded" else f"{name} {state}" for name, state in machine["peers"].items())
        return (
            f"Measured at commit `{machine['commit']}` on one {machine['device']}, with torch {machine['torch']}, "
            f"CUDA {machine['cuda']} and Triton {machine['triton']}.\nThe peers: {peers}."
        )

    def losses(self) -> str:
        return self._markdown(self._losses()) if self._losses() else "None."

    def flashinfer(self) -> str:
        headings = ("batch", "our attention", "FlashMLA", "FlashInfer", "step speedup", "with FlashInfer")
        table = _table(headings, self._with_flashinfer(), text=())
        return f"{table}\n\nFlashInfer was {self._results.flashinfer['method']}."

    def serving(self) -> str:
        return self._markdown(self._rows(["serving"]), without=("x limit",))

    def train(self) -> str:
        records, factor = self._beside_cudnn()
        if not records:
            return _NOT_MEASURED
        cudnn = self._results.cudnn
        return (
            f"{self._markdown(records)}\n\nThe peer was {cudnn['method']}. Its times are multiplied by {factor:.2f}, "
            f"the ratio of `{TRAIN_FORWARD}` in this run to its time in that one."
        )

    def scaling(self) -> str:
        rows = [
            (
                each.name,
                f"{each.microseconds / 1e3:.1f}",
                f"{each.over_limit or 0:.2f}",
                (each.scratch_bytes or 0) >> 20,
            )
            for each in self._rows(["scaling"])
            if each.microseconds and not each.error
        ]
        return _table(("row", "ms", "x limit", "scratch MiB"), rows, text=(0,))

    def between(self) -> str:
        groups: dict[tuple[str, str], list[Record]] = {}
        for case in SUITES["between"]:
            if case.name in self._by_name and self._by_name[case.name].speedup:
                varied = "shapes" if case.scores == "random" else "scores"
                groups.setdefault((varied, case.op), []).append(self._by_name[case.name])
        rows = [
            (op, varied, len(records), _span(op, records), _ranked(records)[0].name)
            for (varied, op), records in groups.items()
        ]
        return _table(("work", "varied", "rows", "speedup", "lowest"), rows, text=(0, 1, 4))

    def conformance(self) -> str:
        summary = self._results.conformance
        totals = {name: sum(map(Counter, ops.values()), Counter()) for name, ops in summary["backends"].items()}
        rows = [(f"`{name}`", *(counts[status] for status in _STATUSES)) for name, counts in totals.items()]
        runs = dict.fromkeys(f"{'some of ' * bool(run['filters'])}the {run['size']} cases" for run in summary["runs"])
        unfinished = sum(run["totals"]["not_run"] for run in summary["runs"])
        lines = [
            f"At commit `{summary['commit']}`, on one {summary['hardware']['name']} with torch "
            f"{summary['versions']['torch']}, over {' and '.join(runs)}:\n",
            _table(("backend", *_STATUSES), rows, text=(0,)),
        ]
        notes = [f"- Failed: {failure}" for failure in summary["failures"]]
        notes += [f"- {unfinished} were left unfinished when a run was stopped."] * bool(unfinished)
        return "\n".join(lines + [""] * bool(notes) + notes)

    def _caveats(self) -> str:
        compared, losses = _ranked(self._rows(_AGAINST_PEERS)), self._losses()
        lines = [
            f"- We lose in {len(losses) or 'none'} of the {len(compared)} rows that time our CUDA inference kernels."
        ]
        if losses:
            lines[0] += " The worst:"
            lines += [f"  - {each.speedup:.2f}: {_in_words(each.name)}" for each in losses[:_MOST_LOSSES_NAMED]]
        batch, *_, speedup, narrowed = self._with_flashinfer()[0]
        lines.append(f"- FlashInfer is not a peer. It would narrow the 16-head step at batch {batch} from {speedup}")
        lines.append(f"  to about {narrowed}.")
        if trained := [each for each in self._beside_cudnn()[0] if each.peer == _CUDNN]:
            span = _span("training", trained)
            lines.append(f"- The [training ops](docs/training.md#time-and-memory) run at {span} of cuDNN's speed,")
            lines.append("  going by its times from another run.")
        cliffs = _span("the serving suite", self._rows(["serving"]))
        lines.append(
            f"- Awkward forms of a call, such as pages of one token, run at {cliffs} of our best form's speed."
        )
        if failed := sum(bool(record.error) for record in self._results.bench.records):
            lines.append(f"- {failed} rows failed, and are in none of these figures.")
        return "\n".join(lines)

    def _beside_cudnn(self) -> tuple[list[Record], float]:
        """The train rows, and cuDNN's scale: as runs differ, our forward's time in this run over that in its own."""
        records, cudnn = [each for each in self._rows(["train"]) if not each.error], self._results.cudnn
        if not any(each.name != TRAIN_FORWARD for each in records):
            return [], 1.0
        forward = next((each.microseconds for each in records if each.name == TRAIN_FORWARD), None)
        if not forward:
            raise ValueError(f"the benchmark has no time for {TRAIN_FORWARD}, by which cuDNN's are scaled")
        factor = forward / cudnn["our_forward_microseconds"]
        theirs = {name: time * factor for name, time in cudnn["microseconds"].items()}
        return [
            replace(each, peer=_CUDNN, peer_microseconds=theirs[each.name]) if each.name in theirs else each
            for each in records
        ], factor

    def _with_flashinfer(self) -> list[tuple[object, ...]]:
        """A step's peer, less what FlashInfer saves on its attention."""
        rows: list[tuple[object, ...]] = []
        for name, theirs in self._results.flashinfer["microseconds"].items():
            batch = name.rpartition("-b")[2]
            attention, step = self._compared(name), self._compared(f"step-h16-b{batch}-c{HEADLINE_CONTEXT >> 10}k")
            narrowed = (step[1] - max(attention[1] - theirs, 0)) / step[0]
            rows.append((batch, *map(format_time, (*attention, theirs)), f"{step[1] / step[0]:.2f}", f"{narrowed:.2f}"))
        return rows

    def _compared(self, name: str) -> tuple[float, float]:
        """Our time and the peer's."""
        record = self._by_name.get(name)
        if not (record and record.speedup and record.microseconds and record.peer_microseconds):
            raise ValueError(f"the benchmark has no speedup for {name}")
        return record.microseconds, record.peer_microseconds

    def _rows(self, suites: Sequence[str], is_wanted: Callable[[Case], bool] = lambda _: True) -> list[Record]:
        cases = (case for suite in suites for case in SUITES[suite] if is_wanted(case))
        return [self._by_name[case.name] for case in cases if case.name in self._by_name]

    def _losses(self) -> list[Record]:
        return [each for each in _ranked(self._rows(_AGAINST_PEERS)) if round(each.speedup or 1, 2) < 1]

    def _markdown(self, records: list[Record], without: Sequence[str] = ()) -> str:
        if not records:
            return _NOT_MEASURED
        is_one_backend = len({record.ran_on for record in records}) == 1
        return Report({}, records).markdown([*without, *["backend"] * is_one_backend])


def plotted(bench: Report) -> Report:
    names = [case.name for case in SUITES["decode"] if _is_headline(case)]
    return Report(bench.machine, [record for record in bench.records if record.name in names])


def _in_words(name: str) -> str:
    """A row's name leaves the usual format out, but whether we lose may turn on it."""
    case = next(case for cases in SUITES.values() for case in cases if case.name == name)
    return in_words(name) + f", on `{case.format}`" * (case.op == "attention" and case.format not in name)


def _is_headline(case: Case) -> bool:
    return case.op == "step" and case.context == HEADLINE_CONTEXT


def _ranked(records: Iterable[Record]) -> list[Record]:
    """Those with a speedup, the lowest first."""
    return sorted((record for record in records if record.speedup), key=lambda record: record.speedup or 0)


def _span(work: str, records: Iterable[Record]) -> str:
    if not (ranked := _ranked(records)):
        raise ValueError(f"the benchmark has no speedup for {work}")
    return " to ".join(dict.fromkeys(f"{record.speedup:.2f}" for record in (ranked[0], ranked[-1])))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], text: Sequence[int]) -> str:
    """`text` lists the columns that are not numbers."""
    rule = ["---" if column in text else "--:" for column in range(len(headings))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, rule, *rows))
