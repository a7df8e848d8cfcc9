"""A run's records as JSON, a terminal table and Markdown."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sieveops.bench.run import Record

_HEADINGS = ("row", "backend", "us", "peer us", "speedup", "target", "x limit", "verdict")
_TEXT_COLUMNS = (0, 1, 7)
_BACKEND_WIDTH = 14


@dataclass
class Report:
    machine: dict[str, Any]
    records: list[Record] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            stored = json.loads(path.read_text())
            known = Record.__dataclass_fields__
            records = [Record(**{key: row[key] for key in row if key in known}) for row in stored["rows"]]
            return cls({key: stored[key] for key in ("device", "sieveops", "torch", "peers")}, records)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a file that `sieveops bench --json` wrote: {error!r}") from error

    def write(self, path: Path) -> None:
        rows = [{**asdict(record), "speedup": record.speedup, "verdict": record.verdict} for record in self.records]
        path.write_text(json.dumps({**self.machine, "rows": rows}, indent=1) + "\n")

    def heading(self) -> str:
        machine = self.machine
        lines = [f"{machine['device']}, sieveops {machine['sieveops']}, torch {machine['torch']}"]
        return "\n".join(lines + [f"  {name}: {state}" for name, state in machine["peers"].items()])

    def summary(self) -> str:
        verdicts = Counter(record.verdict for record in self.records)
        parts = [f"{len(self.records)} rows", f"{verdicts['FAILED']} failed"]
        if aimed := verdicts["met"] + verdicts["missed"]:
            parts.append(f"{verdicts['met']} of {aimed} targets met")
        if gates := [record.verdict for record in self.records if record.gate and record.verdict]:
            parts.append(f"{gates.count('met')} of {len(gates)} gates (*) met")
        return ", ".join(parts)

    def markdown(self) -> str:
        """Gates are in bold, and columns that are empty throughout are left out."""
        rows = [_cells(record, f"**{record.name}**" if record.gate else record.name) for record in self.records]
        rule = ["---" if column in _TEXT_COLUMNS else "--:" for column in range(len(_HEADINGS))]
        used = [column for column in range(len(_HEADINGS)) if any(row[column] for row in rows)]
        lines = ["| " + " | ".join(row[column] for column in used) + " |" for row in (_HEADINGS, rule, *rows)]
        notes = [f"- {record.name}: {note}" for record in self.records for note in _notes(record)]
        return "\n".join(lines + ([""] if notes else []) + notes)


class Table:
    """Lines of fixed widths, so that rows can be printed as they are measured."""

    def __init__(self, names: Sequence[str]) -> None:
        self._widths = (max(map(len, names), default=0) + 2, _BACKEND_WIDTH, 8, 8, 7, 6, 7, 0)

    def heading(self) -> str:
        return self._line(_HEADINGS)

    def row(self, record: Record) -> str:
        line = self._line(_cells(record, f"{record.name} *" if record.gate else record.name))
        return "\n    ".join([line, *_notes(record)])

    def _line(self, cells: Sequence[str]) -> str:
        columns = enumerate(zip(cells, self._widths, strict=True))
        padded = (
            cell.ljust(width) if index in _TEXT_COLUMNS else cell.rjust(width) for index, (cell, width) in columns
        )
        return "  ".join(padded).rstrip()


def format_time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.{1 if microseconds < 100 else 0}f}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _cells(record: Record, name: str) -> tuple[str, ...]:
    over_limit = record.microseconds / record.limit if record.microseconds and record.limit else None
    times = map(format_time, (record.microseconds, record.peer_microseconds))
    ratios = map(_ratio, (record.speedup, record.target, over_limit))
    return (name, record.ran_on or record.backend, *times, *ratios, record.verdict)


def _notes(record: Record) -> list[str]:
    errors = ((record.backend, record.error), (f"the peer, {record.peer}", record.peer_error))
    return [f"{who}: {error}" for who, error in errors if error]
