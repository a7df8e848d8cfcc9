"""Nothing that sieveops runs on an NPU is refused by CANN, goes through the host or falls to the AI CPU.

The calls are conformance's, so a new op or keyword is traced as soon as it has cases. `ci/ascend` runs these.
"""

from contextlib import suppress

import pytest
import torch

import sieveops as so
from sieveops import dcp, speculative, train
from sieveops._conformance import builders as build
from sieveops._conformance.case import QUICK, SMALL, choose
from sieveops._conformance.cases import all_cases
from sieveops._conformance.shapes import BATCHES
from sieveops._conformance.trial import Trial
from sieveops._data.formats import FORMATS
from sieveops._ops.catalog import OPS
from sieveops.conformance.compare import Mismatch
from tests.backends.ascend.simulator import on_wheel
from tests.backends.ascend.simulator.trace import EXCUSED, IS_ON, Trace

pytestmark = pytest.mark.skipif(not IS_ON, reason="runs under ci/ascend")
CHIP = on_wheel.CHIP_OF_SOC.get(on_wheel.SOC)


class TracedTrial(Trial):
    """What Ascend declines runs on the torch backend, as it would for a user. Results are junk, and go unchecked."""

    def __init__(self, trace, seed):
        super().__init__("ascend,torch", torch.device("npu:0"), seed)
        self.trace = trace

    def check(self, call, *, style="plain", rows=None):
        return self.run(call, style=style)

    def launch(self, placed):
        with self.trace.watching():
            return super().launch(placed)


@pytest.fixture
def trace():
    trace = Trace(CHIP)
    yield trace
    assert trace.kernels
    assert not trace.faults, "".join(f"\n{place}, line {line}: {what}" for place, line, what in sorted(trace.faults))


@pytest.mark.parametrize("op", OPS)
def test_op(trace, op):
    small, others = choose(all_cases(), SMALL, [op]), choose(all_cases(), QUICK, [op], ["ascend/", "layout/"])
    for case in {case.name: case for case in small + others if not case.gpus}.values():
        trial = TracedTrial(trace, case.name)
        with suppress(Mismatch):
            if call := case.body(trial):
                trial.run(call)


@pytest.mark.parametrize("style", ["plain", "int64"])
@pytest.mark.parametrize("kind", ["per_row_lengths", "ragged", "ragged_per_row_lengths", "compressed"])
def test_context_parallel_decode(trace, kind, style):
    t, formats, shard = TracedTrial(trace, kind), so.preferred_formats("npu"), dcp.Shard(0, 1, 16)
    scoring = t.place(build.indexer_topk(t, format=formats.index, k=32, **BATCHES[kind]), style)
    keys = t.place(build.sparse_attention(t, format=formats.kv, counts=True, sink=True, **BATCHES[kind]), style)
    with trace.watching():
        for kept in ({}, {"keep_first": 2, "keep_last": 9}):
            picks = dcp.indexer_topk(
                *(scoring[name] for name in ("q", "weights", "cache", "batch", "k")), shard, **kept
            )
        for positions in (keys["indices"], None):
            arguments = (keys["q"], keys["cache"], positions, 0.1, keys["batch"], shard)
            dcp.sparse_attention(*arguments, q_layout="heads", counts=keys["counts"], sink=keys["sink"])
        shard = dcp.Shard(1, 3, 16)
        shard.to_global(shard.to_local(picks))


@pytest.mark.parametrize("format", FORMATS)
def test_context_parallel_gather(trace, format):
    for kind in ("per_row_lengths", "ragged", "ragged_per_row_lengths", "compressed"):
        t = TracedTrial(trace, kind)
        cache, batch, _, _ = build.empty_scene(t, format, **BATCHES[kind])
        call = t.place(build.to_slots(t).but(cache=cache, batch=batch))
        with trace.watching():
            dcp.gather(call["cache"], call["batch"], dcp.Shard(0, 1), 300)


@pytest.mark.skipif(CHIP == "a5", reason="it sums int64 on the AI Core")
def test_each_excuse_is_still_needed(trace):
    batch = so.Batch.causal(*(torch.zeros(shape, dtype=torch.int32, device="npu") for shape in ((4096,), (4096, 1))))
    cache = so.PagedCache.zeros("bf16", 1, 16, dim=1, device="npu")
    with trace.watching():
        dcp.gather(cache, batch, dcp.Shard(0, 1), 1 << 19, num_rows=4096)
    assert trace.excused == set(EXCUSED)


def test_a_training_step(trace):
    shapes = ((3, 4, 576), (9, 576), (4,), (3, 2, 128), (3, 2), (9, 128))
    q, kv, sink, index_q, weights, keys = (
        torch.zeros(shape, dtype=torch.bfloat16, device="npu", requires_grad=True) for shape in shapes
    )
    indices = torch.zeros(3, 5, dtype=torch.int32, device="npu")
    with trace.watching(), torch.autograd.set_multithreading_enabled(False):
        out, lse = train.sparse_attention(q, kv, indices, 0.1, sink=sink, return_lse=True)
        target = train.attention_target(q, kv, indices, 0.1, lse)
        loss = train.indexer_loss(train.indexer_scores(index_q, weights, keys, indices), target)
        (out.sum() + loss.sum()).backward()


def test_speculation(trace):
    probs, tokens = torch.zeros(2, 3, device="npu"), torch.zeros(2, 4, dtype=torch.int64, device="npu")
    with trace.watching():
        speculative.accept_greedy(tokens[:, :3], tokens, speculative.draft_lengths(probs, p_min=0.5, n_min=2))


PLANTED = {
    "refuses uint8 in MaskedFill": lambda ints: ints.byte().masked_fill_(ints > 0, 0),
    "between the host and the device": lambda ints: ints.int() >> 3,
    "waits for the device": lambda ints: ints.scatter_reduce(0, ints, ints, "amax"),
    "SearchSorted of int64 runs on the AI CPU": lambda ints: torch.searchsorted(ints, ints),
    "Index of indices of several shapes": lambda ints: ints.view(2, 2)[ints[:, None], ints],
    **({} if CHIP == "a5" else {"FloorDivides of int64 runs on the AI CPU": lambda ints: ints // 3}),
}


@pytest.mark.parametrize("message", PLANTED)
def test_a_planted_fault_is_found(message):
    trace, ints = Trace(CHIP), torch.zeros(4, dtype=torch.int64).to("npu")
    with trace.watching():
        PLANTED[message](ints)
    assert any(message in fault.what for fault in trace.faults), trace.faults
