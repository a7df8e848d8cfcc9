"""A run's records as JSON, a terminal table and Markdown."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sieveops._files import write_text
from sieveops.bench.record import Record, require

_HEADINGS = ("row", "backend", "us", "peer us", "speedup", "x limit", "peer")
_TEXT_COLUMNS = (0, 1, 6)
_BACKEND_WIDTH = 14
_MACHINE_FIELDS = {"device": str, "sieveops": str, "torch": str, "peers": dict[str, str]}


@dataclass
class Report:
    machine: dict[str, Any]
    records: list[Record] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            stored = require("the whole", json.loads(path.read_bytes()), dict[str, Any])
            for name, kind in _MACHINE_FIELDS.items():
                require(name, stored.get(name), kind)
            rows = require("rows", stored.pop("rows", None), list[Any])
            return cls(stored, [Record.from_json(row, f"rows[{index}]") for index, row in enumerate(rows)])
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{path} is not a file that `sieveops bench --json` wrote: {error}") from error

    def write(self, path: Path) -> None:
        rows = [record.to_json() for record in self.records]
        write_text(path, json.dumps({**self.machine, "rows": rows}, indent=1) + "\n")

    def heading(self) -> str:
        machine = self.machine
        lines = [f"{machine['device']}, sieveops {machine['sieveops']}, torch {machine['torch']}"]
        return "\n".join(lines + [f"  {name}: {state}" for name, state in machine["peers"].items()])

    def summary(self) -> str:
        return f"{len(self.records)} rows, {sum(bool(record.error) for record in self.records)} failed"

    def slowest(self, count: int) -> "Report":
        """The rows with the lowest speedups."""
        compared = (record for record in self.records if record.speedup)
        return Report(self.machine, sorted(compared, key=lambda record: record.speedup or 0)[:count])

    def markdown(self, without: Sequence[str] = ()) -> str:
        """Columns that are empty throughout are left out, as are those headed as in `without`."""
        rows = list(map(_cells, self.records))
        rule = ["---" if column in _TEXT_COLUMNS else "--:" for column in range(len(_HEADINGS))]
        used = [
            index for index, name in enumerate(_HEADINGS) if name not in without and any(row[index] for row in rows)
        ]
        lines = ["| " + " | ".join(row[column] for column in used) + " |" for row in (_HEADINGS, rule, *rows)]
        notes = [f"- {record.name}: {note}" for record in self.records for note in _notes(record)]
        return "\n".join(lines + ([""] if notes else []) + notes)


class Table:
    """Lines of fixed widths, so that rows can be printed as they are measured."""

    def __init__(self, names: Sequence[str]) -> None:
        self._widths = (max(map(len, names), default=0), _BACKEND_WIDTH, 8, 8, 7, 7, 0)

    def heading(self) -> str:
        return self._line(_HEADINGS)

    def row(self, record: Record) -> str:
        return "\n    ".join([self._line(_cells(record)), *_notes(record)])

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


def _cells(record: Record) -> tuple[str, ...]:
    times = map(format_time, (record.microseconds, record.peer_microseconds))
    ratios = map(_ratio, (record.speedup, record.over_limit))
    return (record.name, record.ran_on or record.backend, *times, *ratios, record.peer or "")


def _notes(record: Record) -> list[str]:
    errors = ((f"FAILED on {record.backend}", record.error), ("a peer failed", record.peer_error))
    return [f"{what}: {error}" for what, error in errors if error]
