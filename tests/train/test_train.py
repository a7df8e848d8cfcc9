"""`sieveops.train` against float64 autograd through the formulas, and in the settings that training uses."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sieveops as so
from sieveops import train

SCALE = 0.3


@pytest.fixture
def inputs(device):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (6, 3, 24), "kv": (20, 24), "sink": (3,), "index_q": (6, 4, 8), "weights": (6, 4), "keys": (20, 8)}
    given = {
        name: torch.randn(shape, generator=generator).to(device).requires_grad_() for name, shape in shapes.items()
    }
    indices = torch.randint(-3, 23, (6, 9), generator=generator)
    indices[2] = -1
    return given | {"indices": indices.to(device)}


def ours(q, kv, sink, index_q, weights, keys, indices, **options):
    out, lse = train.sparse_attention(q, kv, indices, SCALE, sink=sink, value_dim=16, return_lse=True, **options)
    scores = train.indexer_scores(index_q, weights, keys, indices, **options)
    loss = train.indexer_loss(scores, train.attention_target(q, kv, indices, SCALE, lse))
    return out.float().sin().sum() + lse.clamp(min=-50).cos().sum() + loss.sum()


def by_formula(q, kv, sink, index_q, weights, keys, indices):
    total = torch.tensor(-50.0).cos() * q.shape[1]  # the empty row's
    for row, picks in enumerate(indices):
        if len(picks := picks[(picks >= 0) & (picks < len(kv))]):
            dots = q[row].double() @ kv[picks].double().T * SCALE
            out = torch.cat([dots, sink.double()[:, None]], 1).softmax(1)[:, :-1] @ kv[picks, :16].double()
            scores = weights[row].double() @ (index_q[row].double() @ keys[picks].double().T).relu()
            wanted = dots.detach().softmax(1).mean(0)
            divergence = torch.nn.functional.kl_div(scores.log_softmax(0), wanted, reduction="sum")
            total = total + out.sin().sum() + dots.logsumexp(1).cos().sum() + divergence
    return total


def loss_and_gradients(function, inputs, **options):
    loss = function(**inputs, **options)
    return loss.float(), *torch.autograd.grad(loss, [each for each in inputs.values() if each.requires_grad])


@pytest.mark.parametrize(
    "form",
    [
        ours,
        lambda **given: ours(**given, deterministic=True),
        lambda **given: checkpoint(lambda: ours(**given), use_reentrant=False),
        lambda **given: torch.compile(ours, fullgraph=True, backend="aot_eager")(**given),
    ],
    ids=["eager", "deterministic", "checkpointed", "compiled"],
)
def test_gradients_follow_the_formulas(inputs, form):
    tolerance = 2e-5 if inputs["q"].is_cpu else 1e-3  # a GPU's fp32 forward is held to 1e-3
    got, want = loss_and_gradients(form, inputs), loss_and_gradients(by_formula, inputs)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def test_the_forward_is_the_inference_ops(inputs):
    q, kv, indices = inputs["q"].bfloat16(), inputs["kv"].bfloat16(), inputs["indices"]
    served = so.sparse_attention(q.detach(), so.PagedCache("bf16", kv.detach()), indices, SCALE, batch=None)
    assert torch.equal(train.sparse_attention(q, kv, indices, SCALE), served)


def test_autocast_casts_the_queries_and_keys(inputs, device):
    with torch.autocast(device, torch.bfloat16):
        got = loss_and_gradients(ours, inputs)
    cast = lambda **given: ours(**given | {name: given[name].bfloat16() for name in ("q", "kv", "index_q", "keys")})  # noqa: E731
    torch.testing.assert_close(got, loss_and_gradients(cast, inputs), rtol=2**-7, atol=1e-5)


def test_the_backward_keeps_the_forwards_backend_and_sees_the_global_flag(inputs, add_backend):
    seen = []
    add_backend("spy", ops=(), sparse_attention_backward=lambda _, call: seen.append(call.deterministic))
    with so.use_backend("spy"):
        out = train.sparse_attention(inputs["q"], inputs["kv"], inputs["indices"], SCALE)
    out.sum().backward(retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == [False, True]


def test_a_second_derivative_is_refused(inputs):
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(ours(**inputs), inputs["q"], create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"kv": given["kv"][:, :8]}, "kv must be 24 wide"),
        (lambda given: {"kv": given["kv"].half()}, "kv must be torch.float32"),
        (lambda given: {"keys": None}, "keys must be a tensor"),
        (lambda given: {"indices": given["indices"][1:]}, "indices must have 6 rows"),
    ],
)
def test_a_bad_argument_is_named(inputs, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(**inputs | change(inputs))


def test_the_inference_ops_point_here(inputs):
    with pytest.raises(RuntimeError, match=r"sieveops\.train"):
        so.topk(inputs["weights"], 2)
