"""Shows which backend runs an op on a chip."""

import argparse
import json

from sieveops._cli.arguments import find_device, positive
from sieveops._data.formats import FORMATS
from sieveops._dispatch.hardware import KNOWN_HARDWARE, probe
from sieveops._ops.catalog import OPS
from sieveops._ops.explain import explain_sample
from sieveops._ops.sample import Shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", choices=OPS, metavar="OP", help=f"one of {', '.join(OPS)}")
    add(
        "--hardware",
        choices=KNOWN_HARDWARE,
        type=str.lower,
        help="a chip with its usual toolchain and no vendor library; default: this machine",
    )
    add("--format", choices=FORMATS, metavar="F", help="the cache's format; default: the chip's preferred one")
    add("--heads", type=positive, metavar="H", help="default: 128, or 64 for the indexer")
    add("--dim", type=positive, metavar="D", help="default: the format's; else 576, or 128 for the indexer")
    add("--page-size", type=positive, default=Shape.page_size, metavar="P", help="default: %(default)s")
    add("--k", type=positive, default=Shape.k, help="default: %(default)s")
    add("--rows", type=positive, default=Shape.rows, metavar="T", help="one a request; default: %(default)s")
    add("--backend", metavar="B", help="an override, as for backend=")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    hardware = KNOWN_HARDWARE[args.hardware] if args.hardware else probe(find_device(None))
    shape = Shape(args.format, args.heads, args.dim, args.page_size, args.k, args.rows)
    explanation = explain_sample(args.op, hardware, shape, args.backend)
    print(json.dumps(explanation.to_json(), indent=2) if args.json else explanation)
    return 0
