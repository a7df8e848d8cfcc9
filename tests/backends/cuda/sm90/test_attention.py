"""Both Hopper attention kernels at every kind of split, which the conformance suite reaches only as plans allow."""

import pytest
import torch

import sieveops as so
from sieveops.backends.cuda.partition import current_partition
from sieveops.backends.cuda.sm90 import attention
from sieveops.backends.cuda.sm90.attention import few_heads, many_heads
from sieveops.backends.cuda.sm90.attention.key_layout import KEY_LAYOUTS
from sieveops.backends.cuda.sm90.attention.plan import Shape
from sieveops.conformance import compare

pytestmark = pytest.mark.sm90

SLOTS = 4096
KEYS = [("bf16", 576), ("fp16", 512), ("fp8_ds_mla", 576), ("fp8_ds_mla", 512), ("fp8_ds_v4", 512)]
MICROSCALED = [("fp8_ds_v41", 512), ("fp4_ds_v41", 512)]


@pytest.fixture(params=[few_heads, many_heads], ids=["few_heads", "many_heads"])
def attend(request, monkeypatch):
    """Runs one kernel at a given split, and holds it against the oracle."""
    torch.manual_seed(0)

    def run(splits, *args, **kwargs):
        def forced(shape, batch_invariant):
            return [(range(shape.rows), min(request.param.plans(shape), key=lambda plan: abs(plan.splits - splits)))]

        monkeypatch.setattr(attention, "schedule", forced)
        so.reload_env()  # drops prepared launches
        kwargs.update(return_lse=True, return_max=True)
        result = so.sparse_attention(*args, backend="cuda_sm90", **kwargs)
        compare.verify(so.sparse_attention, result, *args, **kwargs)
        run.lse = result[1]
        return result[0]

    yield run
    so.reload_env()


def filled_cache(format, dim, magnitudes=1.0):
    cache = so.PagedCache.zeros(format, SLOTS // 64, 64, dim=dim if format in ("bf16", "fp16") else None, device="cuda")
    so.store(cache, torch.randn(SLOTS, dim, device="cuda") * magnitudes, torch.arange(SLOTS, device="cuda"))
    return cache


def queries(rows, heads, dim, format="bf16"):
    return torch.randn(rows, heads, dim, device="cuda").to(torch.float16 if format == "fp16" else torch.bfloat16)


@pytest.mark.parametrize(
    ("heads", "k", "splits"),
    [(12, 133, 1), (64, 2048, 1), (96, 2051, 2), (17, 700, 3), (64, 2048, 7), (40, 900, 13), (16, 2048, 16)],
)
@pytest.mark.parametrize(("format", "dim"), KEYS + MICROSCALED)
def test_every_split_matches_the_oracle(attend, format, dim, heads, k, splits):
    cache, lengths = filled_cache(format, dim), torch.tensor([SLOTS, 3000, 0, 70], device="cuda")
    batch = so.Batch(lengths, torch.stack([torch.randperm(64, device="cuda") for _ in lengths]))
    indices = torch.randint(-300, SLOTS, (4, k), device="cuda")
    q = queries(4, heads, dim, format)
    attend(splits, q, cache, indices, 0.1, batch=batch)
    extras = {"extra_cache": cache, "extra_indices": indices[:, :100], "sink": torch.randn(heads, device="cuda")}
    attend(splits, q, cache, indices, -0.1, batch=batch, counts=lengths // 3, **extras)


@pytest.mark.parametrize("magnitude", [1e-3, 1e5, 1e20, 1e30])
@pytest.mark.parametrize(("format", "dim"), KEYS[2:])
def test_scales_of_any_size(attend, format, dim, magnitude):
    """Scales that grow along the row make the kernels renormalise, and pass the point where 2^120 folds into them."""
    cache = filled_cache(format, dim, torch.logspace(-6, 0, SLOTS, device="cuda")[:, None] * magnitude)
    indices = torch.stack([torch.arange(0, SLOTS, 4), torch.arange(SLOTS - 1, 0, -4)]).cuda()
    attend(2, queries(2, 16, dim) / magnitude, cache, indices, 0.1, batch=None)


@pytest.mark.parametrize(("format", "dim"), KEYS)
def test_scores_that_keep_rising(attend, format, dim):
    q = queries(1, 1, dim, format).expand(1, 16, dim)
    cache = filled_cache(format, dim)
    slots = torch.arange(SLOTS, device="cuda")
    order = (so.gather(cache, slots, dtype=torch.float32)[:, :dim] @ q[0, 0].float()).argsort()
    attend(1, q, cache, order[None], 1.0, batch=None)


@pytest.mark.parametrize(("format", "dim"), [keys for keys in KEYS if keys[0] != "fp16"])
def test_tiny_weights_count_where_the_best_key_holds_zeros(attend, format, dim):
    cache, values = filled_cache(format, dim), torch.randn(2, dim, device="cuda")
    values[0, 1::2], values[:, 0] = 0.0, torch.tensor([1.0, 0.0])
    so.store(cache, values, torch.arange(2, device="cuda"))
    q = torch.zeros_like(queries(1, 16, dim))
    q[0, :, 0] = torch.arange(0, 80, 5)
    attend(1, q, cache, torch.tensor([[0, 1]], device="cuda"), 1.0, batch=None)


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize(("format", "dim"), [keys for keys in KEYS if keys[0] != "fp16"])
def test_sinks_that_leave_the_keys_almost_no_weight(attend, format, dim, splits):
    indices, sink = torch.randint(0, SLOTS, (8, 2048), device="cuda"), torch.linspace(70, 100, 64, device="cuda")
    attend(splits, queries(8, 64, dim), filled_cache(format, dim), indices, 0.1, batch=None, sink=sink)


@pytest.mark.parametrize(("format", "dim"), KEYS)
def test_more_rows_than_blocks(attend, format, dim):
    """A block that stays for several rows passes from long ones to empty ones, and a row's bits do not show it."""
    cache, q = filled_cache(format, dim), queries(500, 17, dim, format)
    indices = torch.randint(-20, SLOTS, (500, 400), device="cuda")
    counts = torch.randint(-200, 500, (500,), device="cuda")
    out = attend(1, q, cache, indices, 0.1, batch=None, counts=counts)
    assert torch.equal(out[490:], attend(1, q[490:], cache, indices[490:], 0.1, batch=None, counts=counts[490:]))


@pytest.mark.parametrize(("k", "splits"), [(300, 1), (2048, 1), (5001, 1), (5001, 3)])
@pytest.mark.parametrize(("format", "dim"), KEYS[::2])
def test_trailing_padding_hides_no_key_that_follows_a_gap(attend, format, dim, k, splits):
    cache, columns = filled_cache(format, dim), torch.arange(k, device="cuda")
    ends = torch.tensor([0, 1, 32, 33, k // 2, k - 2049, k - 2048, k - 1, k] * 20, device="cuda")[:, None]
    is_named = (columns < ends // 7) | (columns == ends - 1)
    indices = torch.randint(0, 3000, (len(ends), k), device="cuda").where(is_named, -1)
    indices[1::2].masked_fill_(~is_named[1::2], 3000)
    batch = so.Batch(torch.full((len(ends),), 3000, device="cuda"))
    extras = {"extra_cache": cache, "extra_indices": indices.flip(0), "extra_batch": batch}
    attend(splits, queries(len(ends), 5, dim, format), cache, indices, 0.1, batch=batch, **extras)


@pytest.mark.parametrize("heads", [16, 64, 96])
def test_rows_past_the_last_full_wave_get_a_launch_of_their_own(heads):
    rows = current_partition(0).sms + 3
    first, last = attention.schedule(
        Shape(KEY_LAYOUTS["fp8_ds_mla", 576], rows, heads, 2048, current_partition(0)), False
    )
    assert (first[0], last[0]) == (range(rows - 3), range(rows - 3, rows))
    lengths = torch.randint(0, SLOTS, (rows,), device="cuda")
    batch = so.Batch(lengths, torch.rand(rows, 64, device="cuda").argsort(1))
    indices = torch.randint(-20, SLOTS, (rows, 2048), device="cuda")
    args = (queries(rows, heads, 576), filled_cache("fp8_ds_mla", 576), indices, 0.1)
    result = so.sparse_attention(*args, batch=batch, return_lse=True, backend="cuda_sm90")
    compare.verify(so.sparse_attention, result, *args, batch=batch, return_lse=True)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(("format", "dim"), KEYS)
@pytest.mark.parametrize("exact_products", [True, False])
def test_lse_near_zero_meets_flashmlas_tolerance(attend, format, dim, splits, exact_products):
    """A few keys that score about -1: in values whose dots are exact in fp32, or through many small inexact terms."""
    cache, slots = filled_cache(format, dim), torch.arange(SLOTS, device="cuda")
    keys = torch.randint(-7, 8, (SLOTS, dim), device="cuda") / 64
    q = (torch.randint(-100, 101, (40, 64, dim), device="cuda") / 1024).to(queries(0, 0, 0, format).dtype)
    keys[:, 0], q[..., 0] = 0.875, -2.5
    if not exact_products:
        keys, q = torch.randn_like(keys) / 10 + 0.06, (torch.randn_like(q.float()) / 10 - 0.06).to(q.dtype)
    so.store(cache, keys, slots)
    keys = so.gather(cache, slots, dtype=torch.float32)[:, :dim]
    indices = torch.randint(0, SLOTS, (40, 200), device="cuda").where(torch.rand(40, 200, device="cuda") < 0.015, -1)
    attend(splits, q, cache, indices, 0.5, batch=None)
    scores = 0.5 * q.double() @ keys[indices].double().mT
    want = scores.where(indices[:, None] >= 0, -torch.inf).logsumexp(2)
    assert (want.abs() < 0.03).sum() > 20
    error = (attend.lse - want).nan_to_num(0.0).abs()
    assert (error <= (3e-5 * want.abs()).clamp(min=1e-6)).all(), error[want.abs() < 0.03].max()


def test_queries_and_output_at_any_address(attend):
    cache, indices = filled_cache("fp8_ds_mla", 576), torch.randint(0, SLOTS, (3, 100), device="cuda")
    wide, out = queries(3, 16, 584), queries(3, 16, 520)
    for start in (0, 1):
        expected = attend(2, wide[..., start : start + 576].contiguous(), cache, indices, 0.1, batch=None)
        q, rope = wide[..., start : start + 512], wide[..., start + 512 : start + 576]
        so.sparse_attention(q, cache, indices, 0.1, batch=None, q_rope=rope, out=out[..., start : start + 512])
        assert torch.equal(out[..., start : start + 512], expected)
