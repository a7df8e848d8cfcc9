"""`python -m tests.backends.cuda.simulator [--sms N] COMMAND ...` runs a `sieveops` command on a simulated H100."""

import argparse
import sys

from sieveops import _cli
from tests.backends.cuda.simulator import simulated_h100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sms", type=int, default=132, help="fewer give each block of a persistent kernel more work")
parser.add_argument("--order", type=int, default=0, help="seeds the order of blocks, warps and copies")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
with simulated_h100(args.sms, args.order):
    sys.exit(_cli.main(args.command))
