"""The two merges of context parallelism, against the time that an H100 takes to stream their bytes.

python -m sieveops.bench.merges
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sieveops import ops
from sieveops.bench.clock import Clock, GraphClock
from sieveops.bench.limit import BYTES_PER_MICROSECOND
from sieveops.conformance import compare

PARTS = (2, 4, 8)
_HEADS, _VALUE_DIM, _K = 16, 512, 2048
_CALLS, _ROUNDS = 4, 3


def _partials(parts: int, rows: int) -> tuple[Any, ...]:
    return torch.randn(parts, rows, _HEADS, _VALUE_DIM, dtype=torch.bfloat16), torch.randn(parts, rows, _HEADS)


def _candidates(parts: int, rows: int) -> tuple[Any, ...]:
    """Each part lists ascending positions of its own, as a rank would."""
    local = torch.randint(1, 32, (parts, rows, _K)).cumsum(2)
    return (local * parts + torch.arange(parts)[:, None, None]).int(), torch.randn(parts, rows, _K), _K


def measure(op: Callable[..., Any], inputs: list[tuple[Any, ...]]) -> tuple[float, int]:
    """The microseconds of one call, and the bytes that it reads and writes."""
    device = inputs[0][0].device
    op(*inputs[0])  # compiles
    clock = (GraphClock if device.type == "cuda" else Clock)([partial(op, *each) for each in inputs], device)
    clock.warm_up()
    time = statistics.median(clock.microseconds() for _ in range(_ROUNDS))
    result = clock.results[0]
    first_row = [each[:, :1] if isinstance(each, Tensor) else each for each in inputs[0]]
    compare.verify(op, tuple(each[:1] for each in result), *first_row)
    return time, sum(each.nbytes for each in (*inputs[0], *result) if isinstance(each, Tensor))


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=4096 if on_gpu else 16)
    rows = parser.parse_args(arguments).rows
    if rows < 1:
        parser.error("--rows must be positive")

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {rows} rows\n")
    print("| op | parts | bytes | us | x limit |\n|---" + "|--:" * 4 + "|")
    for op, make in ((ops.merge_partials, _partials), (ops.merge_topk, _candidates)):
        for parts in PARTS:
            with torch.device("cuda" if on_gpu else "cpu"):
                inputs = [make(parts, rows) for _ in range(_CALLS)]
            time, moved = measure(op, inputs)
            over_limit = time * BYTES_PER_MICROSECOND / moved
            print(f"| `{op.__name__}` | {parts} | {moved:,} | {time:.1f} | {over_limit:.2f} |", flush=True)


if __name__ == "__main__":
    main()
