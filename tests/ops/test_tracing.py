"""torch.compile, torch.export and opcheck."""

import copy
import gc
import io

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import sieveops as so
from sieveops._ops.catalog import OPS
from sieveops._torch_internals import pytree


def assert_same(got, want):
    for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Step(torch.nn.Module):
    def forward(self, cache, values, slots, index_q, weights, index_cache, batch, q):
        so.store(cache, values, slots)
        positions = so.indexer_topk(*so.quantize_query(index_q, weights), index_cache, batch, 16)
        return so.sparse_attention(q, cache, positions, 0.07, batch=batch) * 2


@pytest.fixture
def step_inputs(make_calls, device):
    def make(*sizes):
        calls = {name: arguments for name, (_, arguments) in make_calls(device, *sizes).items()}
        store, index, scoring = calls["store"], calls["quantize_query"], calls["indexer_topk"]
        written = (store["cache"], store["values"], store["slots"].clone())
        return (
            *written,
            index["q"],
            index["weights"],
            scoring["cache"],
            scoring["batch"],
            calls["sparse_attention"]["q"],
        )

    return make


def assert_same_step(traced, inputs):
    twin = copy.deepcopy(inputs)
    assert_same((traced(*inputs), inputs[0]), (Step()(*twin), twin[0]))


def test_every_op_compiles_as_one_graph(make_calls, device):
    calls, twins = make_calls(device), make_calls(device)

    def run_all(calls):
        results = [op(**arguments) for op, arguments in calls.values()]
        return [result for result in results if result is not None]

    assert_same(torch.compile(run_all, fullgraph=True, backend="aot_eager")(calls), run_all(twins))
    for name, contract in OPS.items():
        for written in contract.record.written_inputs:
            assert_same(calls[name][1][written], twins[name][1][written])


@pytest.mark.parametrize("name", OPS)
def test_opcheck(make_calls, device, name):
    op, arguments = make_calls(device)[name]
    recorded = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "sieveops":
                recorded.append((func, args, kwargs))
            return func(*args, **kwargs or {})

    with Recorder():
        op(**arguments)
    ((func, args, kwargs),) = recorded
    assert func is getattr(torch.ops.sieveops, name).default
    assert set(torch.library.opcheck(func, args, kwargs).values()) == {"SUCCESS"}


def test_new_shapes_do_not_recompile_a_dynamic_step(step_inputs):
    compiled = torch.compile(Step(), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_step(compiled, step_inputs(3, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, step_inputs(9, 4))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inductor_writes_the_cache_in_place(step_inputs, add_backend):
    inputs, addresses = step_inputs(), []
    compiled = torch.compile(Step(), fullgraph=True)
    assert_same_step(compiled, inputs)
    add_backend("spy", ops=(), store=lambda self, call: addresses.append(call.cache.planes[0].data_ptr()))
    with so.use_backend("spy"):
        compiled(*inputs)
    assert addresses == [inputs[0].planes[0].data_ptr()]


def test_a_batch_and_a_cache_may_be_made_inside_the_graph(make_calls, device):
    _, arguments = make_calls(device)["sparse_attention"]

    def attend(q, plane, indices, lengths, table):
        batch = so.Batch.causal(lengths, table, max_length=100)
        return so.sparse_attention(
            q, so.PagedCache("fp8_ds_mla", plane), indices, 0.1, batch=batch, out=q[..., :512] * 0
        )

    batch = arguments["batch"]
    inputs = (arguments["q"], arguments["cache"].planes[0], arguments["indices"], batch.lengths, batch.block_table)
    assert_same(torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs), attend(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_step_survives_saving(step_inputs, strict):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Step(), step_inputs(), strict=strict), saved)
    saved.seek(0)
    assert_same_step(torch.export.load(saved).module(), step_inputs())


def test_an_export_with_dynamic_shapes_takes_other_sizes(step_inputs):
    inputs = step_inputs(3, 7)
    shapes = torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(inputs):
        shapes[tensor] = dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO)
    assert_same_step(torch.export.export(Step(), inputs, dynamic_shapes=shapes).module(), step_inputs(9, 4))


def test_kept_ends_and_blocks_trace(make_calls, device):
    class Layers(torch.nn.Module):
        def forward(self, q, weights, cache, batch, k):
            first, scores, blocks = so.indexer_topk(
                q, weights, cache, batch, k, keep_last=3, top_blocks=4, return_scores=True
            )
            later = so.indexer_topk(q, weights, cache, batch, k, within=blocks)
            return first, later, so.topk(scores, 4, keep_first=1)

    arguments = make_calls(device)["indexer_topk"][1]
    want = Layers()(**arguments)
    assert_same(torch.compile(Layers(), fullgraph=True, backend="aot_eager")(**arguments), want)
    assert_same(torch.export.export(Layers(), (), arguments).module()(**arguments), want)


def test_a_traced_call_keeps_no_cache_alive(device):
    gather, slots = torch.compile(so.gather, fullgraph=True, backend="eager"), torch.tensor([5], device=device)
    for value in range(3):  # each plane may take the last one's address
        plane = torch.full((8, 4), float(value), device=device)
        assert gather(so.PagedCache("fp32", plane), slots).tolist() == [[value] * 4]
        storage = StorageWeakRef(plane.untyped_storage())
        del plane
        gc.collect()
        assert storage.expired()


def test_meta_tensors_give_shapes(make_calls):
    for op, arguments in make_calls().values():
        if OPS[op.__name__].record.written_inputs:
            continue
        got = op(**pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments))
        for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(op(**arguments)), strict=True):
            assert (ours.shape, ours.dtype, ours.is_meta) == (theirs.shape, theirs.dtype, True)
