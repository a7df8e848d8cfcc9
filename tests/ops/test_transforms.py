"""`Norm` and `Rotary`: their meaning by other means than the oracle's, their checks, and tracing."""

import copy
import io

import pytest
import torch
from torch.nn import functional

import sieveops as so
from sieveops._torch_internals import pytree
from sieveops.conformance import compare, oracle

X, TABLE, POSITIONS = torch.ones(3, 16), torch.ones(5, 8), torch.arange(3)


@pytest.mark.parametrize("transform", [so.transform, oracle.transform], ids=["op", "oracle"])
def test_the_steps_are_pytorchs_norms_complex_products_and_sylvesters_matrix(transform):
    def check(got, want):
        torch.testing.assert_close(got.float(), want)

    x, weight, bias = torch.randn(3, 2, 16), torch.randn(16), torch.randn(16)
    check(transform(x, norm=so.Norm(weight, bias, center=True)), functional.layer_norm(x, [16], weight, bias, 1e-6))
    normed = functional.rms_norm(x[..., :10], [10], weight[:10], 0.5)
    check(transform(x, norm=so.Norm(weight[:10], eps=0.5)), torch.cat([normed, x[..., 10:]], 2))

    turns = torch.polar(torch.ones(5, 4), torch.randn(5, 4))
    table, positions, used = torch.cat([turns.real, turns.imag], 1), torch.tensor([3, -7, 99]), turns[[3, 0, 4], None]
    last = torch.view_as_real(torch.complex(x[..., 8::2], x[..., 9::2]) * used).flatten(2)
    check(transform(x, rotary=so.Rotary(table, positions)), torch.cat([x[..., :8], last], 2))
    first = torch.complex(x[..., :4], x[..., 4:8]) * used.conj()
    rotary = so.Rotary(table, positions, offset=0, interleaved=False, inverse=True)
    check(transform(x, rotary=rotary), torch.cat([first.real, first.imag, x[..., 8:]], 2))

    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    check(transform(x, hadamard=True), x @ signs / 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: so.Norm([1.0]), "weight must be a tensor"),
        (lambda: so.Norm(X), r"weight must have shape \[n\]"),
        (lambda: so.Norm(X[0, :0]), "at least 1 channel"),
        (lambda: so.Norm(X[0], X[0, :3]), r"bias must have the weight's shape \[16\]"),
        (lambda: so.Norm(X[0], 1e-6), "bias must be a tensor"),
        (lambda: so.Norm(eps=-1.0), "eps must be at least 0"),
        (lambda: so.Norm(eps=None), "eps must be a Python number"),
        (lambda: so.Rotary(TABLE[:, :7], POSITIONS), "r/2 cosines and r/2 sines"),
        (lambda: so.Rotary(TABLE[:0], POSITIONS), "at least one row"),
        (lambda: so.Rotary(TABLE.to(torch.complex64), POSITIONS), "table must be torch.bfloat16"),
        (lambda: so.Rotary(TABLE, POSITIONS.float()), "positions must be torch.int32"),
        (lambda: so.Rotary(TABLE, POSITIONS, offset=-8), "offset must be at least 0"),
        (lambda: so.Rotary(TABLE, POSITIONS, interleaved="neox"), "interleaved must be True or False"),
    ],
)
def test_bad_norms_and_rotaries(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("width", "steps", "message"),
    [
        (16, {"norm": torch.nn.RMSNorm(16)}, "norm must be a Norm, got RMSNorm"),
        (16, {"norm": so.Norm(torch.ones(17))}, "at most the row's 16 channels, got 17"),
        (16, {"norm": so.Norm(None, torch.ones(8))}, r"norm.bias must have shape \[16\]"),
        (16, {"norm": so.Norm(torch.ones(8, device="meta"))}, "norm.weight must be on cpu"),
        (16, {"rotary": (TABLE, POSITIONS)}, "rotary must be a Rotary, got tuple"),
        (16, {"rotary": so.Rotary(TABLE, POSITIONS[:2])}, r"rotary.positions must have shape \[3\]"),
        (16, {"rotary": so.Rotary(TABLE.to("meta"), POSITIONS)}, "rotary.table must be on cpu"),
        (16, {"rotary": so.Rotary(TABLE, POSITIONS, offset=9)}, "8 channels from offset 9, but the row has only 16"),
        (6, {"rotary": so.Rotary(TABLE, POSITIONS)}, "8 channels, but the row has only 6"),
        (12, {"hadamard": True}, "power of two, got 12"),
        (16, {"hadamard": torch.eye(16)}, "hadamard must be True or False"),
    ],
)
def test_steps_that_do_not_fit_the_row_are_refused_before_anything_is_written(width, steps, message):
    x, cache = X[:, :width], so.PagedCache.zeros("fp32", 1, 4, dim=width)
    calls = [(so.transform, x), (so.store, cache, x, POSITIONS), (so.quantize_query, x[:, None], x[:, :1])]
    for op, *arguments in calls[:2] if "norm" in steps else calls:
        with pytest.raises((TypeError, ValueError), match=message):
            op(*arguments, **steps)
    assert not cache.planes[0].any()


def test_a_parameter_may_be_wrapped_under_autograd_but_not_used():
    norm = so.Norm(torch.nn.Parameter(torch.full((16,), 2.0)), eps=0.0)
    with torch.no_grad():
        assert so.transform(X, norm=norm).eq(2).all()
    with pytest.raises(RuntimeError, match=r"^norm\.weight requires a gradient"):
        so.transform(X, norm=norm)


def test_a_repeated_call_follows_what_has_changed(device):
    x, table = torch.randn(3, 16, device=device), torch.randn(5, 8, device=device)
    norm, rotary = so.Norm(x[0].clone()), so.Rotary(table, POSITIONS.to(device))
    changes = [(norm, "eps", 0.5), (norm, "center", True), (norm, "weight", x[1]), (norm, "bias", x[2])]
    changes += [(rotary, "offset", 2), (rotary, "interleaved", False), (rotary, "inverse", True)]
    changes += [(rotary, "table", table.T.contiguous().T), (rotary, "table", table[:, :0])]
    for owner, name, value in changes:
        setattr(owner, name, value)
        for _ in range(2):
            compare.verify(so.transform, so.transform(x, norm=norm, rotary=rotary), x, norm=norm, rotary=rotary)


class Layer(torch.nn.Module):
    def forward(self, cache, slots, q, weights, norm, rotary):
        so.store(cache, q[:, 0], slots, norm=norm, rotary=rotary, hadamard=True)
        first = so.Rotary(rotary.table, rotary.positions + 1, offset=0, interleaved=False)
        so.transform(q[..., 32:], norm=so.Norm(eps=0.25), rotary=first, out=q[..., 32:])
        return so.quantize_query(q, weights, dtype=torch.int8, rotary=first, hadamard=True)


def layer_inputs(rows, device):
    q, weights, weight, table = (torch.randn(*shape) for shape in ((rows, 4, 128), (rows, 4), (128,), (20, 64)))
    cache, slots = so.PagedCache.zeros("fp8_index", 2, 8), torch.randperm(16)[:rows].clone()
    inputs = (cache, slots, q, weights, so.Norm(weight, center=True), so.Rotary(table, slots + 2, inverse=True))
    return pytree.tree_map(lambda tensor: tensor.to(device), inputs)


def assert_same_layer(traced, inputs):
    twin = copy.deepcopy(inputs)
    got, want = (traced(*inputs), inputs), (Layer()(*twin), twin)
    for pair in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        compare.same_bits(*pair)


def test_the_steps_compile_as_one_graph_for_any_number_of_rows(device):
    torch.compiler.reset()
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_layer(compiled, layer_inputs(5, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_layer(compiled, layer_inputs(9, device))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_exported_steps_survive_saving(device, strict):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), layer_inputs(5, device), strict=strict), saved)
    saved.seek(0)
    assert_same_layer(torch.export.load(saved).module(), layer_inputs(5, device))
