"""Attention over narrow and wide keys at every split, which the conformance suite reaches only as plans allow."""

from contextlib import nullcontext

import pytest
import torch

import sieveops as so
from sieveops._conformance.builders import VALUE_DIMS
from sieveops.backends.cuda.partition import current_partition
from sieveops.backends.cuda.sm90 import attention
from sieveops.backends.cuda.sm90.attention import slices
from sieveops.backends.cuda.sm90.attention.key_layout import KEY_LAYOUTS
from sieveops.backends.cuda.sm90.attention.plan import Shape
from sieveops.backends.cuda.sm90.attention.schedule import schedule
from sieveops.conformance import compare, oracle
from tests.backends.cuda.simulator import simulated_h100
from tests.backends.cuda.simulator.cases import kernels_that_pass

SLOTS, NARROW, WIDE = 4096, 160, 1088


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.sm90)])
def device(request):
    torch.manual_seed(0)
    with simulated_h100() if request.param == "cpu" else nullcontext(), torch.device(request.param):
        yield request.param
    so.reload_env()


@pytest.fixture
def attend(device, monkeypatch):
    """Runs the kernel at a given split and number of head groups, and holds it against the oracle."""

    def run(splits, head_groups, q, indices, **kwargs):
        def forced(shape, batch_invariant):
            plans = {(plan.splits, plan.head_groups): plan for plan in slices.plans(shape)}
            return ((range(shape.rows), plans[splits, head_groups]),)

        monkeypatch.setattr(attention, "schedule", forced)
        so.reload_env()  # drops prepared launches
        dim = q.shape[2]
        cache = so.PagedCache.zeros("bf16", SLOTS // 64, 64, dim=dim, device=device)
        oracle.store(cache, torch.randn(SLOTS, dim), torch.arange(SLOTS))
        if "extra_indices" in kwargs:
            kwargs["extra_cache"] = cache
        kwargs.update(value_dim=VALUE_DIMS[dim], return_lse=True, return_max=True)
        result = so.sparse_attention(q, cache, indices, 2 / dim**0.5, backend="cuda_sm90", **kwargs)
        compare.verify(so.sparse_attention, result, q, cache, indices, 2 / dim**0.5, **kwargs)

    return run


def queries(rows, heads, dim):
    return torch.randn(rows, heads, dim).bfloat16()


@pytest.mark.parametrize("splits", slices.SPLITS)
@pytest.mark.parametrize(
    ("dim", "heads", "head_groups"), [(NARROW, 32, 1), (NARROW, 19, 2), (NARROW, 41, 2), (WIDE, 19, 2)]
)
def test_every_split_matches_the_oracle(attend, dim, heads, head_groups, splits):
    lengths = torch.tensor([SLOTS, 0, 70])
    batch, indices = so.Batch(lengths, torch.rand(3, 64).argsort(1)), torch.randint(-300, SLOTS, (3, 700))
    extras = {"extra_indices": indices[:, :50], "extra_batch": batch, "sink": torch.randn(heads) + 6}
    attend(splits, head_groups, queries(3, heads, dim), indices, batch=batch, **extras)


@pytest.mark.parametrize(("k", "splits"), [(400, 1), (2200, 1), (2200, 3)])
@pytest.mark.parametrize("dim", [NARROW, WIDE])
def test_trailing_padding_hides_no_key_that_follows_a_gap(attend, dim, k, splits):
    columns, ends = torch.arange(k), torch.tensor([0, 1, 33, k // 2, k - 2049, k - 2048, k - 1, k])[:, None]
    indices = torch.randint(0, SLOTS, (len(ends), k)).where((columns < ends // 7) | (columns == ends - 1), -1)
    attend(splits, 1, queries(len(ends), 5, dim), indices, batch=None, extra_indices=indices.flip(0))


@pytest.mark.parametrize(
    "case",
    [
        "rope_apart",
        "rope_apart/odd_split",
        "softmax/peaked/fp16",
        "empty_rows",
        "batch_invariant",
        "picked/garbage/pages",
        "dense/batch/ragged",
        "softmax/rising",
    ],
)
@pytest.mark.parametrize("form", ["narrow", "wide"])
def test_case_passes_in_the_simulator(form, case):
    assert "sm90/attention/slices/kernel.cu" in kernels_that_pass(f"sparse_attention/{form}/{case}", sms=4)


def test_dense_rows_that_may_be_skewed_are_split_widely():
    with simulated_h100():
        shape = Shape(KEY_LAYOUTS["bf16", NARROW], 500, 32, 1 << 16, current_partition(-1))
        ((_, even),), ((_, skewed),) = (schedule(shape._replace(may_be_skewed=each), False) for each in (False, True))
    assert (even.splits, skewed.splits) == (1, 8)


@pytest.mark.parametrize(
    ("dim", "value_dim", "reason"),
    [
        (160, 160, "needs value_dim 128 on keys 160 wide, got 160"),
        (192, 128, "needs keys 160, 512, 576 or 1088 wide, got 192"),
    ],
)
def test_other_widths_are_declined_with_the_reason(device, dim, value_dim, reason):
    cache, q = so.PagedCache.zeros("bf16", 1, 64, dim=dim, device=device), torch.zeros(1, 4, dim).bfloat16()
    with pytest.raises(so.UnsupportedError, match=reason):
        so.sparse_attention(q, cache, torch.tensor([[0]]), 1.0, batch=None, value_dim=value_dim, backend="cuda_sm90")
