"""`sieveops conformance`: runs the conformance suite."""

import argparse
import contextlib
import json
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Iterator

from tqdm import tqdm

from sieveops._cli.arguments import file_path
from sieveops._conformance.case import FULL, SMALL, choose
from sieveops._conformance.cases import all_cases
from sieveops._conformance.environment import backend_names, default_device, default_size, describe_environment
from sieveops._conformance.report import Report
from sieveops._conformance.runner import Runner
from sieveops._conformance.workers import Pool
from sieveops._files import check_writable, write_text
from sieveops._ops.catalog import OPS

_MAX_DEFAULT_JOBS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", default=[], help="a backend, a family or 'auto'; repeatable (default: every one)")
    add("--device", help="such as cpu, cuda:1 or npu:0 (default: the accelerator, if there is one)")
    add("--op", action="append", default=[], choices=OPS, metavar="OP", help="only this op; repeatable")
    add("--case", action="append", default=[], help="a case's name, or a part of one with * for anything; repeatable")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--full", action="store_true", help="add the large cases")
    size.add_argument("--small", action="store_true", help="only the small cases (the default in Triton's interpreter)")
    add("--report", type=file_path, metavar="FILE.json", help="write every result, the hardware and the versions")
    add("--seed", type=int, default=0, help="changes every input, and the shapes of the random cases")
    add("--jobs", "-j", type=int, help="worker processes; 0 runs in this one (default: one a core on a GPU, else 0)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="when a worker's case counts as hung")
    add("--time-limit", type=float, metavar="SECONDS", help="stop after this long, and fail if cases are left")
    add("--sanitizer", action="store_true", help="for compute-sanitizer: no guards, and the oracle on the CPU")
    add("--list", action="store_true", help="print the cases' names and run nothing")


def run(args: argparse.Namespace) -> int:
    size = FULL if args.full else SMALL if args.small or args.sanitizer else default_size()
    cases = choose(all_cases(), size, args.op, args.case)
    if args.list:
        print("\n".join(case.name for case in cases))
        return 0 if cases else 1
    if args.report:
        check_writable(args.report)
    started = time.monotonic()
    runner = Runner(args.device or default_device(), args.seed, is_sanitized=args.sanitizer)
    jobs = min(_default_jobs(runner) if args.jobs is None else args.jobs, len(cases))
    pool = Pool(runner, jobs, args.timeout) if jobs > 0 else None
    names = backend_names(args.backend, "--backend")
    environment = pool.describe_environment() if pool else describe_environment(runner)
    environment |= {"size": size.name.lower(), "filters": [*args.op, *args.case]}

    gpus = 0 if args.sanitizer else environment["hardware"]["gpus"]
    runnable = [case for case in cases if case.gpus <= gpus]
    # Mixing the ops keeps workers from compiling the same kernel at once, and a run that is cut short covers them all.
    runnable.sort(key=lambda case: (not case.is_heavy, case.size, zlib.crc32(case.name.encode())))
    report = Report(runner, environment, runnable, names, len(cases) - len(runnable))
    _fill(report, pool, None if args.time_limit is None else started + args.time_limit)
    report.seconds = time.monotonic() - started
    print(report.summary(), flush=True)
    if args.report:
        write_text(args.report, json.dumps(report.to_json(), indent=1) + "\n")
    return 0 if report.is_success else 1


def _fill(report: Report, pool: Pool | None, deadline: float | None) -> None:
    outcomes = (pool or report.runner).run_all(report.cases, report.backends)
    progress = tqdm(total=report.totals["not_run"], unit="case", leave=False, disable=None)
    with contextlib.closing(outcomes), progress, contextlib.suppress(KeyboardInterrupt), _interrupt_at(deadline, pool):
        for outcome in outcomes:
            report.outcomes.append(outcome)
            progress.update()
            if outcome.status == "failed":
                progress.write(report.describe_failure(outcome))
                sys.stdout.flush()
                if pool is None and not report.runner.is_healthy():
                    progress.write("that case left the device unusable; with --jobs 1 or more the run goes on")
                    return


@contextlib.contextmanager
def _interrupt_at(deadline: float | None, pool: Pool | None) -> Iterator[None]:
    """A run that is stopped, by the deadline or by a signal, still reports what it has."""

    def interrupt(*_: object) -> None:
        if pool:
            print(f"stopped while running: {', '.join(pool.running)}")
        raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGTERM, signal.SIGALRM)}
    if deadline is not None:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
    try:
        yield
    finally:
        if deadline is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _default_jobs(runner: Runner) -> int:
    if runner.is_sanitized or not runner.device.startswith("cuda"):
        return 0
    return min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS)
