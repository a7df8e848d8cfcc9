"""Streams that own part of the GPU give the usual results on the CUDA backend, eagerly and in graphs."""

import contextlib

import pytest
import torch

import sieveops as so
from sieveops.backends.cuda.partition import current_partition
from sieveops.conformance import compare

pytestmark = [pytest.mark.sm90, pytest.mark.timeout(300, method="thread")]


@pytest.fixture(scope="module")
def calls():
    """Calls that the whole GPU would serve with its largest clusters, and with every SM."""
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    cache, keys = (so.PagedCache.zeros(name, 64, 64, device="cuda") for name in ("fp8_ds_mla", "fp8_index"))
    for each in (cache, keys):
        so.store(each, normal(4096, each.dim), torch.arange(4096, device="cuda"))
    calls = []
    for rows, length in [(1, 262144), (5, 20000), (40, 9000)]:
        table = torch.randint(64, (rows, -(-length // 64)), device="cuda")
        batch = so.Batch(torch.full((rows,), length, device="cuda"), table)
        scoring = (*so.quantize_query(normal(rows, 64, 128), normal(rows, 64)), keys, batch)
        indices, positions = torch.randint(length, (rows, 2048), device="cuda"), torch.arange(1024, device="cuda")
        calls += [
            (so.topk, (normal(rows, length).float(), 2048), {}),
            (so.indexer_logits, scoring, {}),
            (so.indexer_topk, (*scoring, 2048), {}),
            (so.merge_topk, (positions.view(2, 1, 512).repeat(1, rows, 1), normal(2, rows, 512).float(), 512), {}),
        ]
        for heads in (16, 128):
            attending = (normal(rows, heads, 576), cache, indices, 0.05)
            calls += [(so.sparse_attention, attending, {"batch": batch, "batch_invariant": on}) for on in (False, True)]
    skewed = so.Batch(torch.tensor([9000] + [50] * 39, device="cuda"), table.repeat(1, 8))
    calls.append(
        (so.sparse_attention, (normal(40, 16, 576), cache, None, 0.05), {"batch": skewed, "batch_invariant": False})
    )
    return [(op, args, kwargs, op(*args, **kwargs, backend="cuda_sm90")) for op, args, kwargs in calls]


def run(calls):
    return [op(*args, **kwargs, backend="cuda_sm90") for op, args, kwargs, _ in calls]


def check(calls, results):
    for (op, args, kwargs, on_whole_gpu), result in zip(calls, results, strict=True):
        if op is so.sparse_attention and not kwargs["batch_invariant"]:
            compare.verify(op, result, *args, **kwargs)
        else:
            torch.testing.assert_close(result, on_whole_gpu, rtol=0, atol=0)


@contextlib.contextmanager
def share_of_the_gpu(sms, by_stream):
    """Either a green context's own stream, or the default stream while that context is current."""
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if by_stream:
            stack.enter_context(torch.cuda.stream(context.Stream()))
        else:
            context.set_context()
            stack.callback(context.pop_context)
        assert current_partition(0).sms == sms
        yield
        torch.cuda.current_stream().synchronize()


@pytest.mark.parametrize("by_stream", [True, False])
@pytest.mark.parametrize("sms", [112, 16])
def test_calls_that_were_planned_for_the_whole_gpu(calls, sms, by_stream):
    run(calls)
    with share_of_the_gpu(sms, by_stream):
        results = run(calls)
    check(calls, results)
    check(calls, run(calls))


@pytest.mark.parametrize("sms", [112, 16])
def test_a_graph_whose_capture_is_the_first_use_of_the_stream(calls, sms):
    graph = torch.cuda.CUDAGraph()
    with share_of_the_gpu(sms, by_stream=True):
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = run(calls)
        graph.replay()
        torch.cuda.current_stream().synchronize()
        graph.reset()
    check(calls, results)
