"""Times the ops beside DeepGEMM, SGLang's top-k and FlashMLA."""

import argparse
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch
from tqdm import tqdm

from sieveops._cli.arguments import add_device, file_path, find_device, positive
from sieveops._dispatch.overrides import parse
from sieveops._files import check_writable
from sieveops.bench.case import AUTO, Case
from sieveops.bench.compiling import compile_ahead
from sieveops.bench.inputs import Pools
from sieveops.bench.plot import check_plot, plot
from sieveops.bench.report import Report, Table
from sieveops.bench.run import describe_machine, run_case
from sieveops.bench.suites import SUITES, SWEEP, select_cases

_ALL = "all"
_SLOWEST_LISTED = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = parser.add_argument
    add("--suite", choices=[*SUITES, _ALL, SWEEP], help="default: decode, or all with --rows", **many)
    add("--rows", metavar="PATTERN", help="only the rows whose names match, such as 'step-h16-*'", **many)
    add("--seed", type=int, metavar="N", help="draws the rows of the sweep suite; default: 0")
    add("--backend", metavar="B", help="time each of these backends; default: auto", **many)
    add_device(parser)
    add("--jobs", "-j", type=positive, metavar="N", help="first compile every row's kernels in N processes")
    add("--json", type=file_path, metavar="FILE", help="write the results, after every row")
    add("--plot", type=file_path, metavar="FILE", help="draw our times beside the peers' (.png, .svg or .pdf)")
    add("--markdown", action="store_true", help="print the table as Markdown")
    add("--load", type=file_path, metavar="FILE", help="show the results in an earlier run's JSON instead of measuring")
    add("--list", action="store_true", help="print the rows' names and stop")


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    if args.seed is not None and SWEEP not in _suites(args):
        raise ValueError("--seed draws the rows of --suite sweep, and no other suite's")
    if args.load:
        report = _load(args)
    else:
        device, backends = find_device(args.device), list(dict.fromkeys(args.backend or [AUTO]))
        for backend in backends:
            parse(backend, "--backend")
        cases = select_cases(_suites(args), args.rows or (), shrink=device.type == "cpu", seed=args.seed or 0)
    if args.list:
        names = (record.name for record in report.records) if args.load else (case.name for case in cases)
        print("\n".join(dict.fromkeys(names)))
        return 0

    if not args.load:
        with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            report = _measure(cases, backends, device, args)
    elif not args.markdown:
        table = Table([record.name for record in report.records])
        print(report.heading(), "", table.heading(), *map(table.row, report.records), sep="\n")
    if SWEEP in _suites(args) and not args.markdown:
        slowest = report.slowest(_SLOWEST_LISTED).records
        print("\nThe lowest speedups:", *map(Table([record.name for record in slowest]).row, slowest), sep="\n")
    print(report.markdown() if args.markdown else f"\n{report.summary()}")
    if args.json:
        report.write(args.json)
    if args.plot:
        plot(report, args.plot)
    return int(any(record.error for record in report.records))


def _measure(cases: list[Case], backends: list[str], device: torch.device, args: argparse.Namespace) -> Report:
    report, table, pools = Report(describe_machine(device)), Table([case.name for case in cases]), Pools(device)
    stream = sys.stderr if args.markdown else sys.stdout
    print(report.heading(), file=stream)
    if device.type == "cpu":
        print("  On a CPU the shapes are small and the calls eager.", file=stream)
    if args.jobs:
        stream.flush()
        start = time.monotonic()
        compile_ahead(cases, backends, device, args.jobs)
        print(f"  Compiling took {time.monotonic() - start:.0f} s.", file=stream)
    print(f"\n{table.heading()}", file=stream, flush=True)
    with tqdm(cases, unit="row", leave=False, disable=None) as progress:
        for case in progress:
            progress.set_description(case.name)
            for record in run_case(case, backends, pools):
                report.records.append(record)
                progress.write(table.row(record), file=stream)
            stream.flush()
            if args.json:
                report.write(args.json)
    return report


def _suites(args: argparse.Namespace) -> list[str]:
    names = args.suite or [_ALL if args.rows else "decode"]
    return [suite for name in names for suite in (SUITES if name == _ALL else [name])]


def _check_outputs(args: argparse.Namespace) -> None:
    """A run must not be lost to a mistyped path."""
    for path in filter(None, (args.json, args.plot)):
        check_writable(path)
    if args.plot:
        check_plot(args.plot)
    if args.load and args.json and args.load.resolve() == args.json.resolve():
        raise ValueError(f"--json would overwrite the file given to --load, {args.load}")


def _load(args: argparse.Namespace) -> Report:
    report = Report.read(args.load)
    if args.suite or args.rows:
        cases = select_cases(
            _suites(args), args.rows or (), shrink=report.machine["device"] == "cpu", seed=args.seed or 0
        )
        names = {case.name for case in cases}
        report.records = [record for record in report.records if record.name in names]
    if args.backend:
        report.records = [record for record in report.records if record.backend in args.backend]
    if not report.records:
        raise ValueError(f"{args.load} holds no row of those asked for")
    return report
