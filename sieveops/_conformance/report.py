"""Presents a run: each failure as it comes, the op-by-backend table, and JSON."""

import os
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sieveops._conformance.case import Case
from sieveops._conformance.runner import Outcome, Runner
from sieveops._ops.catalog import OPS

STATUSES = ("passed", "failed", "declined")
_MAX_REASONS = 8


@dataclass
class Report:
    """`left_out` counts the chosen cases that need more GPUs than there are."""

    runner: Runner
    environment: dict[str, Any]
    cases: Sequence[Case]
    backends: Sequence[str]
    left_out: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def totals(self) -> dict[str, int]:
        return {**_count(self.outcomes), "not_run": len(self.cases) * len(self.backends) - len(self.outcomes)}

    @property
    def is_success(self) -> bool:
        totals = self.totals
        return totals["passed"] > 0 and totals["failed"] == totals["not_run"] == 0

    def command_for(self, outcome: Outcome) -> str:
        variables = [
            f"{name}={shlex.quote(value)}"
            for name, value in sorted(os.environ.items())
            if name.startswith("SIEVEOPS_") or name == "TRITON_INTERPRET"
        ]
        words = ["--backend", outcome.backend, "--device", self.runner.device, "--case", outcome.case]
        if self.runner.seed:
            words += ["--seed", str(self.runner.seed)]
        if self.runner.is_sanitized:
            words.append("--sanitizer")
        return " ".join([*variables, "sieveops conformance", shlex.join(words)])

    def describe_failure(self, outcome: Outcome) -> str:
        lines = "\n".join([*filter(None, outcome.details), f"$ {self.command_for(outcome)}"])
        return f"FAILED {outcome.case} on {outcome.backend}\n{textwrap.indent(lines, '    ')}"

    def summary(self) -> str:
        by_backend = {name: [each for each in self.outcomes if each.backend == name] for name in self.backends}
        active = [name for name, outcomes in by_backend.items() if any(each.status != "declined" for each in outcomes)]
        lines = _table({name: by_backend[name] for name in active or self.backends})
        for name in active or self.backends:
            lines += _declines(name, by_backend[name])
        if idle := [name for name in self.backends if active and name not in active and by_backend[name]]:
            lines += ["", "declined every case:", *(f"  {name}: {_main_reason(by_backend[name])}" for name in idle)]
        hardware, totals = self.environment["hardware"], self.totals
        counts = ", ".join(f"{count} {status.replace('_', ' ')}" for status, count in totals.items() if count)
        lines += ["", f"{counts or 'no case ran'} on {hardware['device']} ({hardware['name']}) in {self.seconds:.0f} s"]
        if self.left_out:
            needed = "a second GPU" if hardware["gpus"] else "a GPU"
            needed = "a GPU with no sanitizer" if self.runner.is_sanitized else needed
            lines.append(f"{self.left_out} more cases need {needed}")
        if totals["declined"] and not totals["passed"] + totals["failed"]:
            lines.append("no case ran: every one was declined")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        results = []
        for each in sorted(self.outcomes, key=lambda each: (each.case, each.backend)):
            entry: dict[str, Any] = {"case": each.case, "op": each.op, "backend": each.backend, "status": each.status}
            if each.status == "declined":
                entry["reasons"] = list(each.details)
            elif each.status == "failed":
                entry |= {"message": "\n".join(each.details), "command": self.command_for(each)}
            results.append(entry | {"seconds": round(each.seconds, 3)})
        run = {"seed": self.runner.seed, "seconds": round(self.seconds, 1), "left_out": self.left_out}
        return {**self.environment, **run, "totals": self.totals, "results": results}


def _count(outcomes: Iterable[Outcome]) -> dict[str, int]:
    counts = Counter(str(each.status) for each in outcomes)
    return {status: counts[status] for status in STATUSES}


def _table(columns: dict[str, list[Outcome]]) -> list[str]:
    rows = [["passed/failed/declined", *columns]]
    for op in OPS:
        cells = [_count(each for each in outcomes if each.op == op) for outcomes in columns.values()]
        if any(sum(cell.values()) for cell in cells):
            rows.append([op, *("/".join(map(str, cell.values())) for cell in cells)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _ranked_reasons(outcomes: list[Outcome]) -> list[list[str]]:
    """The reasons to decline by kind, the commonest first. Those that differ only in the value that came are one."""
    kinds: dict[str, list[str]] = {}
    for reason in (reason for each in outcomes if each.status == "declined" for reason in each.details):
        kinds.setdefault(re.sub(r"\bgot\b.*", "", reason), []).append(reason)
    return sorted(kinds.values(), key=len, reverse=True)


def _main_reason(outcomes: list[Outcome]) -> str:
    """Why a backend declines the ops that it does implement, if the run had any."""
    firsts = (reasons[0] for reasons in _ranked_reasons(outcomes))
    return min(firsts, key=lambda reason: reason.startswith("does not implement"), default="no reason given")


def _declines(backend: str, outcomes: list[Outcome]) -> list[str]:
    declined, ranked = _count(outcomes)["declined"], _ranked_reasons(outcomes)
    if not declined:
        return []
    lines = [f"  {len(each):4}  {each[0]}{' ...' * (len(set(each)) > 1)}" for each in ranked[:_MAX_REASONS]]
    if len(ranked) > _MAX_REASONS:
        lines.append(f"        and {len(ranked) - _MAX_REASONS} more reasons, which --report lists")
    return ["", f"{backend} declined {declined} of {len(outcomes)}:", *lines]
