"""The stored results, and how new runs become them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sieveops._files import write_text
from sieveops.bench.case import AUTO
from sieveops.bench.report import Report

FOLDER = Path("docs/results")
_BENCH, _CONFORMANCE, _FLASHINFER = "h100-bench.json", "h100-conformance.json", "flashinfer.json"
_CUDNN = "cudnn.json"


@dataclass
class Results:
    bench: Report
    conformance: dict[str, Any]
    flashinfer: dict[str, Any]
    cudnn: dict[str, Any]

    @classmethod
    def read(cls, root: Path) -> "Results":
        folder = root / FOLDER
        return cls(
            Report.read(folder / _BENCH), *(_load(folder / name) for name in (_CONFORMANCE, _FLASHINFER, _CUDNN))
        )

    def write(self, root: Path) -> None:
        self.bench.write(root / FOLDER / _BENCH)
        write_text(root / FOLDER / _CONFORMANCE, json.dumps(self.conformance, indent=1) + "\n")


def merge_benchmarks(paths: Sequence[Path], commit: str) -> Report:
    reports = list(map(Report.read, paths))
    for path, report in zip(paths, reports, strict=True):
        _require_h100(path, report.machine["device"])
        if missing := [name for name, state in report.machine["peers"].items() if state.startswith("missing")]:
            raise ValueError(f"{path} was measured without {' and '.join(missing)}, so its peers are not the fastest")
    by_name = {record.name: record for report in reports for record in report.records if record.backend == AUTO}
    return Report(reports[-1].machine | {"commit": commit}, list(by_name.values()))


def summarise_conformance(paths: Sequence[Path], commit: str) -> dict[str, Any]:
    """Counts by backend and op, in place of the reports' tens of thousands of results."""
    reports, statuses = list(map(_load, paths)), {}
    for path, report in zip(paths, reports, strict=True):
        try:
            _require_h100(path, report["hardware"]["name"])
            statuses |= {(each["backend"], each["op"], each["case"]): each["status"] for each in report["results"]}
            run = {"commit": commit, **{key: report[key] for key in ("hardware", "versions")}}
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file that `sieveops conformance --report` wrote: {error!r}") from error
    counts: dict[str, dict[str, Counter[str]]] = {}
    for (backend, op, _), status in sorted(statuses.items()):
        counts.setdefault(backend, {}).setdefault(op, Counter())[status] += 1
    return run | {
        "runs": [{key: each.get(key) for key in ("size", "filters", "seed", "seconds", "totals")} for each in reports],
        "failures": [f"{case} on {backend}" for (backend, _, case), status in statuses.items() if status == "failed"],
        "backends": {
            name: ops for name, ops in counts.items() if any(set(each) != {"declined"} for each in ops.values())
        },
    }


def _require_h100(path: Path, device: str) -> None:
    if "H100" not in device:
        raise ValueError(f"{path} was measured on {device}, and the published results are an H100's")


def _load(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
