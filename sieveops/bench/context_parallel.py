"""One rank's compute time and bytes sent in a context-parallel decode step, measured on a single device.

    python -m sieveops.bench.context_parallel

No link is used: buffers of the right size and content stand in for what the collectives would deliver.
"""

import argparse
import statistics
from functools import partial

import torch
from torch import Tensor

from sieveops import ops
from sieveops._data.batch import Batch
from sieveops._data.key_source import KeySource
from sieveops._dcp.indexer_topk import offer_candidates, pick_candidates
from sieveops._dcp.sparse_attention import Packet, attend_locally
from sieveops.bench.case import Case
from sieveops.bench.clock import Clock, GraphClock
from sieveops.bench.inputs import Inputs, Pools, make_inputs
from sieveops.conformance import compare
from sieveops.dcp import Shard

WORLD_SIZES = (1, 2, 4, 8, 16)
_HEADS, _VALUE_DIM, _ROUNDS = 128, 512, 3


class _Rank:
    """Rank 0's work on one set of inputs, which hold its share of each request."""

    def __init__(self, inputs: Inputs, world_size: int) -> None:
        local, case = inputs.batch, inputs.case
        self._inputs, self._shard = inputs, Shard(0, world_size)
        self._batch = Batch.causal(local.lengths * world_size, local.block_table, max_length=case.context * world_size)
        self._packet = Packet(case.rows, _VALUE_DIM, inputs.q.dtype)
        # Other weights over the same keys give each other rank scores of its own.
        others = (
            self._offer(Shard(rank, world_size), torch.randn_like(inputs.weights)) for rank in range(1, world_size)
        )
        self._offers = torch.stack([self._offer(self._shard, inputs.weights), *others])
        self._positions = pick_candidates(self._offers)

    def indexer_topk(self) -> Tensor:
        self._offer(self._shard, self._inputs.weights)
        return pick_candidates(self._offers)

    def sparse_attention(self) -> Tensor:
        inputs = self._inputs
        keys = [KeySource(inputs.cache, self._positions, None, self._batch)]
        sent = attend_locally(self._packet, inputs.q, None, inputs.scale, self._shard, keys)
        ops.merge_partials(*self._packet.views(sent.unflatten(0, (self._shard.world_size, -1))))
        return sent

    def step(self) -> tuple[Tensor, Tensor]:
        return self.indexer_topk(), self.sparse_attention()

    def verify(self, positions: Tensor, sent: Tensor) -> None:
        inputs, candidates = self._inputs, (self._offers[:, 0], self._offers[:, 1].view(torch.float32))
        compare.verify(ops.merge_topk, positions, *candidates, inputs.case.k)
        local = (inputs.q, inputs.cache, self._shard.to_local(positions), inputs.scale)
        compare.verify(ops.sparse_attention, self._packet.views(sent), *local, batch=inputs.batch, return_lse=True)

    def bytes_sent(self, sent: Tensor) -> int:
        """The offer goes to every other rank, and each gets its own heads of the partial result."""
        world_size = self._shard.world_size
        return (world_size - 1) * (self._offers[0].nbytes + sent.nbytes // world_size)

    def _offer(self, shard: Shard, weights: Tensor) -> Tensor:
        inputs = self._inputs
        return offer_candidates(inputs.index_q, weights, inputs.index_cache, self._batch, inputs.case.k, shard)


def measure(batch: int, context: int, world_size: int, pools: Pools) -> tuple[list[float], int]:
    """The microseconds of `indexer_topk`, of `sparse_attention` and of both; and the bytes sent."""
    case = Case("step", batch, context=context // world_size, heads=_HEADS)
    ranks = [_Rank(inputs, world_size) for inputs in make_inputs(case, pools)]
    ranks[0].step()  # compiles
    make_clock = GraphClock if pools.device.type == "cuda" else Clock
    parts = (_Rank.indexer_topk, _Rank.sparse_attention, _Rank.step)
    clocks = [make_clock([partial(part, rank) for rank in ranks], pools.device) for part in parts]
    for clock in clocks:
        clock.warm_up()
    times = [statistics.median(clock.microseconds() for _ in range(_ROUNDS)) for clock in clocks]
    positions, sent = clocks[-1].results[-1]
    ranks[-1].verify(positions, sent)
    return times, ranks[-1].bytes_sent(sent)


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8] if on_gpu else [1], help="requests")
    parser.add_argument("--context", type=int, default=1 << 20 if on_gpu else 4096, help="tokens in each request")
    args = parser.parse_args(arguments)
    if min(args.batch) < 1 or args.context < 1 or args.context % WORLD_SIZES[-1]:
        parser.error(f"--batch must be positive, and --context a positive multiple of {WORLD_SIZES[-1]}")

    torch.manual_seed(0)
    pools = Pools(torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"))
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {args.context} tokens a request; microseconds\n")
    print("| batch | ranks | `indexer_topk` | `sparse_attention` | step | bytes sent |\n" + "|---:" * 6 + "|")
    for batch in args.batch:
        for world_size in WORLD_SIZES:
            times, sent = measure(batch, args.context, world_size, pools)
            cells = (batch, world_size, *(f"{time:.1f}" for time in times), f"{sent:,}")
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
