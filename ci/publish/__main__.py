"""Takes in new H100 results, if any are given, and generates the docs' figures from the stored ones."""

import argparse
import subprocess
import sys
from pathlib import Path

from ci.publish.pages import publish
from ci.publish.results import Results, merge_benchmarks, summarise_conformance
from sieveops._cli.arguments import file_path
from sieveops.bench.suites import SUITES, select_cases

ROOT = Path(__file__).parents[2]


def main(arguments: list[str] | None = None, root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser(prog="make publish", description=__doc__)
    parser.add_argument("--bench", type=file_path, nargs="+", metavar="FILE", help="from `sieveops bench --json`")
    parser.add_argument("--conformance", type=file_path, nargs="+", metavar="FILE", help="from its `--report`")
    parser.add_argument("--commit", default="HEAD", help="the one that was measured; default: %(default)s")
    args = parser.parse_args(arguments)
    try:
        results = Results.read(root)
        if args.bench:
            results.bench = merge_benchmarks(args.bench, resolve_commit(args.commit))
        if args.conformance:
            results.conformance = summarise_conformance(args.conformance, resolve_commit(args.commit))
        publish(root, results)
    except (OSError, ValueError) as error:
        sys.exit(f"make publish: {error}")
    sound = {record.name for record in results.bench.records if not record.error and not record.peer_error}
    if lacking := [case.name for case in select_cases(list(SUITES)) if case.name not in sound]:
        print(f"These rows are missing or have a failure: {' '.join(lacking)}")


def resolve_commit(name: str) -> str:
    """The machine that measures need not have the repository, so its files name no commit."""
    command = ["git", "-C", str(ROOT), "rev-parse", "--short", "--verify", "--quiet", f"{name}^{{commit}}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"--commit {name} is not a commit of this repository")
    return done.stdout.strip()


if __name__ == "__main__":
    main()
