"""What the `torch` backend promises beyond the conformance suite."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sieveops as so
from sieveops._data import ordering
from sieveops._data.elements import E4M3, Elements
from sieveops._data.formats import FORMATS
from sieveops._ops.catalog import OPS
from sieveops._torch_internals import pytree
from sieveops.backends.torch import codec, limits
from sieveops.conformance import compare
from sieveops.dispatch import backends


@pytest.fixture(autouse=True)
def on_torch():
    with so.use_backend("torch"):
        yield


@pytest.fixture
def limited_device(monkeypatch):
    """Has the CPU taken for an accelerator without float64 or fp8."""
    monkeypatch.setattr(limits, "has_every_dtype", lambda device: False)
    monkeypatch.setattr(limits, "is_host", lambda device: False)
    monkeypatch.setattr(ordering, "searches_fast", lambda device: False)


class RefuseWhatAnNpuLacks(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} synchronises"
        assert func.overloadpacket.__name__ not in ("nonzero", "unique_consecutive"), f"{func} synchronises"
        result = func(*args, **kwargs or {})
        if not func.is_view:
            tensors = [leaf for leaf in pytree.tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            assert not {torch.float64, E4M3} & {tensor.dtype for tensor in tensors}, func
        return result


@pytest.mark.parametrize("name", [op for op in OPS if not OPS[op].record.written_inputs and op != "indexer_topk"])
def test_a_limited_device_needs_no_sync_float64_or_fp8(make_calls, limited_device, monkeypatch, name):
    op, arguments = make_calls()[name]
    method = getattr(backends()["torch"], name)

    def guarded(call):
        with RefuseWhatAnNpuLacks():
            method(call)

    monkeypatch.setattr(backends()["torch"], name, guarded)
    so.reload_env()
    compare.verify(op, op(**arguments), **arguments)


@pytest.mark.parametrize("format", FORMATS)
def test_a_limited_device_stores_the_same_bytes(format, request):
    want, got = (so.PagedCache.zeros(format, 3, 4, dim=None if FORMATS[format].dims else 24) for _ in range(2))
    values, slots = torch.randn(4, want.dim) * torch.tensor([[1e-6], [1], [1], [300]]), torch.tensor([9, -1, 0, 3])
    so.store(want, values, slots)
    request.getfixturevalue("limited_device")
    so.store(got, values, slots)
    for ours, theirs in zip(got.planes, want.planes, strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("format", FORMATS)
def test_a_cache_first_used_in_inference_mode_can_be_written_outside_it(format):
    cache = so.PagedCache.zeros(format, 1, 4, dim=None if FORMATS[format].dims else 24)
    with torch.inference_mode():
        so.store(cache, torch.full((1, cache.dim), 3.0), torch.tensor([0]))
    so.store(cache, torch.full((1, cache.dim), 3.0), torch.tensor([1]))
    assert so.gather(cache, torch.tensor([0, 1])).eq(3).all()


def test_e4m3_by_arithmetic_matches_the_dtype(limited_device):
    codes = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(
        codec.decode(codes, Elements.E4M3), codes.view(E4M3).float(), rtol=0, atol=0, equal_nan=True
    )
    halves = torch.arange(2**16).short().view(torch.float16).float()
    halves = halves[halves.abs() <= 448]
    values = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0)])
    assert torch.equal(codec.encode(values, Elements.E4M3), values.to(E4M3).view(torch.uint8))


def test_a_rows_bits_do_not_depend_on_its_batch(device):
    cache = so.PagedCache("fp32", torch.randn(900, 40, device=device))
    q, weights = torch.randn(7, 5, 40, device=device), torch.randn(7, 5, device=device)
    lengths = torch.tensor([900, 3, 257, 0, 600, 256, 31], device=device)

    def run(rows, max_length):
        batch = so.Batch(lengths[rows], max_length=max_length)
        attended = so.sparse_attention(q[rows], cache, None, 0.3, batch=batch, batch_invariant=True, return_lse=True)
        return *attended, so.indexer_logits(q[rows], weights[rows], cache, batch)

    out, lse, logits = run(slice(None), None)
    for row, length in enumerate(lengths.tolist()):
        for alone, together in zip(run(slice(row, row + 1), length), (out, lse, logits[:, :length]), strict=True):
            assert torch.equal(alone[0], together[row])


def test_indexer_topk_stays_within_its_workspace():
    cache, budget = so.PagedCache.zeros("fp8_index", 256, 64), 8 << 20
    batch = so.Batch.causal(torch.tensor([16384]), torch.arange(256)[None])
    q, weights, out = torch.randn(200, 2, 128), torch.randn(200, 2), torch.empty(200, 64, dtype=torch.int32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        so.indexer_topk(q, weights, cache, batch, 64, max_workspace_bytes=budget, out=out)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    assert budget // 4 < held.max() <= budget


@pytest.mark.gpu
def test_every_op_can_be_captured(make_calls):
    calls = list(make_calls("cuda").values())

    def run_all():
        results = pytree.tree_leaves([op(**arguments) for op, arguments in calls])
        return [result for result in results if result is not None]  # ops that write in place return nothing

    run_all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = run_all()
    calls[3][1]["batch"].lengths.copy_(torch.tensor([0, 9]))
    graph.replay()
    for ours, theirs in zip(got, run_all(), strict=True):
        compare.same_bits(ours, theirs)
