"""The attention's backward in the simulator: conformance, what its sizes do not reach, and how the work is cut."""

import math

import pytest
import torch

from sieveops import train
from sieveops._conformance.cases.training import attention, attention_backward
from sieveops._conformance.trial import DeclinedError, Trial, same_results
from sieveops.backends.cuda.sm90.backward import plan
from tests.backends.cuda.simulator import simulated_h100
from tests.backends.cuda.simulator.cases import kernels_that_pass


@pytest.fixture
def trial():
    return Trial("cuda_sm90", torch.device("cpu"), "backward")


def test_runs_of_rows_and_windows_of_keys(trial, monkeypatch):
    monkeypatch.setattr(plan, "_SCRATCH_BYTES", 300 << 10)
    monkeypatch.setattr(plan, "_WINDOW_WORDS", 3)
    call = attention_backward(trial, rows=11, heads=40, dim=576, num_keys=300, counts=True, sink=True, grad_lse=True)
    with simulated_h100(sms=6) as gpu:
        trial.check(call, style="padded")
    assert [spec.name for spec in gpu.launches] == ["find_columns", "query_gradients", "key_gradients"] * 2


@pytest.mark.parametrize("name", ["q", "grad_output"])
def test_what_is_not_finite_stays_with_its_rows_keys(trial, name):
    call = attention_backward(trial, rows=4, heads=8, dim=576, k=20, pattern="empty_rows")
    spoilt = call[name].clone()
    spoilt[:2, 3, 5], spoilt[:2, 4, 6] = math.nan, math.inf
    with simulated_h100(sms=3):
        (grad_q, grad_kv, _), got = trial.run(call), trial.run(call.but(**{name: spoilt}))
    is_picked = torch.isin(trial.arange(len(grad_kv)), call["indices"][1])
    assert is_picked.any() and not got[1][is_picked].isfinite().any()
    assert grad_kv[~is_picked].any() and torch.equal(got[1][~is_picked], grad_kv[~is_picked])
    assert torch.equal(got[0][[0, 2, 3]], grad_q[[0, 2, 3]])


def test_the_deterministic_mode_does_not_depend_on_the_order_of_blocks(trial):
    call = attention_backward(trial, rows=16, heads=33, dim=576, k=40, deterministic=True)

    def in_two_orders(call):
        for seed in range(2):
            with simulated_h100(12, seed):
                results = trial.check(call)
            yield results

    same_results(*in_two_orders(call), "in another order")
    first, second = in_two_orders(call.but(deterministic=False))
    assert not torch.equal(first[1], second[1])


@pytest.mark.slow
@pytest.mark.usefixtures("trial")
@pytest.mark.parametrize("case", [case.name for case in attention if "/latent/" in case.name])
def test_conformance(case):
    assert len(kernels_that_pass(case, sms=7)) == (0 if case.endswith("rows/0") else 3)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("sms", "shape"),
    [
        (132, {"rows": 9, "heads": 64, "dim": 576, "k": 2048, "num_keys": 8000}),
        (21, {"rows": 75, "heads": 128, "dim": 512, "k": 100, "num_keys": 500, "counts": True}),
        (2, {"rows": 17, "heads": 16, "dim": 576, "k": 2048, "num_keys": 60_000, "dtype": torch.float16}),
        (7, {"rows": 3, "heads": 256, "dim": 512, "k": 130, "num_keys": 129, "dtype": torch.float16}),
        (7, {"rows": 2, "heads": 1, "dim": 576, "k": plan.MOST_PICKS, "num_keys": 700}),
    ],
)
def test_large_shapes(trial, sms, shape, deterministic):
    with simulated_h100(sms):
        trial.check(attention_backward(trial, deterministic=deterministic, **shape))


@pytest.mark.slow
def test_autograd_reaches_the_kernels(trial):
    call = attention_backward(trial, heads=16, dim=576)

    def gradients(backend):
        q, kv = (call[name].nan_to_num().requires_grad_() for name in ("q", "kv"))
        out = train.sparse_attention(q, kv, call["indices"], call["scale"], backend=backend)
        return torch.autograd.grad(out.sum(), (q, kv))

    expected = gradients("torch")
    with simulated_h100(sms=4) as gpu:
        for got, want in zip(gradients("cuda_sm90"), expected, strict=True):
            assert (got.float() - want.float()).norm() < 0.01 * want.float().norm()
    assert gpu.launches[-1].name == "key_gradients"


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"heads": 257}, "at most 256 heads, got 257"),
        ({"k": 32769, "rows": 1, "heads": 1}, "at most 32768 picks a row, got 32769"),
        ({"value_dim": 576}, "value_dim 512, got 576"),
        ({"dtype": torch.float32}, "bf16 or fp16, got torch.float32"),
    ],
)
def test_other_shapes_are_declined(trial, shape, reason):
    call = attention_backward(trial, dim=576, **shape)
    with simulated_h100(), pytest.raises(DeclinedError, match=reason):
        trial.run(call)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [1, 16, 17, 64, 128, 256])
@pytest.mark.parametrize("width", [0, 1, 640, 2048, 2049, 32768])
def test_scratch_and_shared_memory_are_bounded(heads, width, deterministic):
    cut = plan.Plan(1 << 20, heads, 576, width, 2**31 - 1, deterministic, 132)
    assert 0 < 4 * cut.run_groups * sum(cut.group_words.values()) <= 280 << 20
    assert cut.column_shared_bytes <= 226 << 10
    assert width << cut.row_shift <= plan.MOST_PICKS and max(heads, 16) << cut.row_shift <= plan.MOST_HEADS
