"""Dense attention whose rows are cut on the device: at every kind of boundary, and the same each time."""

import itertools

import pytest
import torch

import sieveops as so
from sieveops.backends.cuda.partition import current_partition
from sieveops.backends.cuda.sm90 import attention
from sieveops.backends.cuda.sm90.attention import balanced
from sieveops.backends.cuda.sm90.attention.key_layout import KEY_LAYOUTS
from sieveops.backends.cuda.sm90.attention.plan import Shape
from sieveops.backends.cuda.sm90.attention.schedule import schedule
from sieveops.conformance import compare

pytestmark = [pytest.mark.sm90, pytest.mark.timeout(120, method="thread")]

PAGES, LIMIT = 64, 1 << 16
LENGTHS = {
    "one long row": [LIMIT - 1],
    "long among short": [70, 0, 20001, 1, 640, 5000, 0, 64, 65, 9000, 300],
    "even": [200] * 260,
    "empty": [0, 0, 0],
    "more rows than threads": [row * 37 % 150 for row in range(600)] + [2500],
}


@pytest.fixture(autouse=True)
def always_balanced(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(
        attention, "schedule", lambda shape, _: [(range(shape.rows), plan) for plan in balanced.plans(shape)]
    )


def filled(format, dim):
    cache = so.PagedCache.zeros(format, PAGES, 64, dim=dim if format in ("bf16", "fp16") else None, device="cuda")
    so.store(cache, torch.randn(cache.num_slots, dim, device="cuda"), torch.arange(cache.num_slots, device="cuda"))
    return cache


def table_for(requests):
    return torch.randint(-1, PAGES, (requests, LIMIT // 64), device="cuda")


def check(rows, heads, cache, dim, indices=None, **kwargs):
    q = torch.randn(rows, heads, dim, device="cuda").to(KEY_LAYOUTS[cache.format, dim].operand.dtype)
    args, kwargs = (q, cache, indices, 0.1), {"return_lse": True, "return_max": True, **kwargs}
    result, again = (so.sparse_attention(*args, **kwargs, backend="cuda_sm90") for _ in range(2))
    compare.verify(so.sparse_attention, result, *args, **kwargs)
    torch.testing.assert_close(again, result, rtol=0, atol=0)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("heads", [12, 96])
@pytest.mark.parametrize(("format", "dim"), [("bf16", 576), ("fp16", 512), ("fp8_ds_mla", 576)])
def test_rows_of_any_lengths(format, dim, heads, lengths):
    rows = len(LENGTHS[lengths])
    batch = so.Batch(torch.tensor(LENGTHS[lengths], device="cuda"), table_for(rows))
    check(rows, heads, filled(format, dim), dim, batch=batch)


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("is_extra_dense", [False, True])
def test_cuts_through_either_of_two_caches_in_a_ragged_batch_with_sinks(heads, is_extra_dense):
    cache, counts = filled("fp8_ds_v4", 512), [2, 0, 1, 4]
    bounds, rows = torch.tensor([*itertools.accumulate(counts, initial=1)], device="cuda"), sum(counts) + 3
    batch = so.Batch.causal(torch.tensor([9000, 5, 300, 2000], device="cuda"), table_for(4), cu_seqlens_q=bounds)
    picks, ends = torch.randint(2000, (rows, 1500), device="cuda"), torch.randint(1500, (rows, 1), device="cuda")
    picks = picks.where(torch.arange(1500, device="cuda") < ends, -1)
    first, second = (picks, None) if is_extra_dense else (None, picks)
    extras = {"extra_cache": cache, "extra_indices": second, "extra_batch": batch}
    sink, most = torch.linspace(-5, 90, heads, device="cuda"), torch.randint(700, 12000, (rows,), device="cuda")
    check(rows, heads, cache, 512, first, batch=batch, counts=most, sink=sink, **extras)


def test_a_row_whose_pieces_see_nothing_gives_zeros():
    table = table_for(2)
    table[0], table[1, 3:] = -1, -1
    check(2, 16, filled("bf16", 576), 576, batch=so.Batch(torch.tensor([30000, 30000], device="cuda"), table))


@pytest.mark.parametrize(
    ("rows", "columns", "is_balanced"), [(128, LIMIT, True), (32, LIMIT, True), (128, 2048, False), (2, LIMIT, False)]
)
def test_only_a_batch_that_could_gain_is_balanced(rows, columns, is_balanced):
    shape = Shape(KEY_LAYOUTS["bf16", 576], rows, 16, columns, current_partition(0), may_be_skewed=True)
    assert bool(schedule(shape, False)[0][1].workers) == is_balanced
    assert not schedule(shape, True)[0][1].workers
