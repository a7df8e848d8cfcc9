"""The `sieveops` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from sieveops._dispatch.interface import UnsupportedError
from sieveops._version import __version__

COMMANDS = {
    "demo": "run a decode step at DeepSeek V3.2's shapes: backends, error, time",
    "info": "show the hardware, versions and each backend's state",
    "explain": "show which backend runs an op on a chip, and why the others do not",
    "conformance": "check backends against the float64 oracle",
    "bench": "time the ops beside their peers",
    "tune": "time Triton's tile sizes for a model on this card, and keep the fastest",
    "warmup": "compile a model's kernels ahead of serving",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="sieveops", description="Sparse attention operators for every chip.")
    parser.add_argument("--version", action="version", version=f"sieveops {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # the others' imports would only slow this one down
            command = import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come from files, and the locale may be ASCII
    try:
        status = int(command.run(args))
        sys.stdout.flush()
        return status
    except (ValueError, UnsupportedError) as error:
        print(f"sieveops {args.command}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        _drop_unwritten_output()
        return 141
    except OSError as error:
        print(f"sieveops {args.command}: {error}", file=sys.stderr)
        _drop_unwritten_output()
        return 2
    except KeyboardInterrupt:
        return 130


def _drop_unwritten_output() -> None:
    """Or the flush at exit would fail too, with a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
