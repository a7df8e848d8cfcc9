"""The conditions and tolerances of FlashMLA's and DeepGEMM's own test suites, which differ from our contract's.

They run in inference mode with bf16 as the default type, pad every axis of their tensors, fill unused slots with NaN,
and bound a whole tensor's dissimilarity as well as each element's error.
"""

import pytest
import torch

import sieveops as so
from sieveops.compat import deep_gemm, flash_mla
from sieveops.conformance import oracle

E4M3 = torch.float8_e4m3fn
INVALID = (-(2**31), -123456, -1, 2**31 - 1)


@pytest.fixture(autouse=True)
def their_defaults(device):
    precision = torch.get_float32_matmul_precision()
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("high")
    with torch.inference_mode():
        yield
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision(precision)


def scattered(tensor):
    """The same values with a gap after every axis."""
    *leading, last = tensor.shape
    room = tensor.new_empty((*(size + 1 for size in leading), last + 128))
    return room[tuple(map(slice, tensor.shape))].copy_(tensor)


def dissimilarity(got, want):
    got, want = got.double(), want.double()
    return float((got - want).square().sum() / (got.square() + want.square()).sum().clamp(min=1e-12))


def assert_near(got, want, absolute, relative, overall=1e-7):
    is_finite = want.isfinite()
    assert got.shape == want.shape and got[~is_finite].double().equal(want[~is_finite].double())
    got, want = got[is_finite].double(), want[is_finite].double()
    assert ((got - want).abs() / (relative * want.abs()).clamp(min=absolute) < 1).all()
    assert dissimilarity(got, want) <= overall


def distinct_picks(lengths, k):
    """`[*lengths.shape, k]` different numbers under each length, in no order, then -1."""
    order = torch.rand(*lengths.shape, max(int(lengths.max()), k), dtype=torch.float32)
    picks = order.masked_fill(torch.arange(order.shape[-1]) >= lengths[..., None], -1).topk(k).indices.int()
    return picks.masked_fill(picks >= lengths[..., None], -1)


def mixed_sink(heads):
    sink = torch.randn(heads, dtype=torch.float32)
    sink[0::3], sink[1::3] = torch.inf, -torch.inf
    return sink


def plain_attention(q, keys, is_valid, scale, sink):
    """In float64, for `keys [..., K, d]`."""
    keys = keys.double().masked_fill(~is_valid[..., None], 0)
    scores = (q.double() @ keys.mT * scale).masked_fill(~is_valid[..., None, :], -torch.inf)
    lse = scores.logsumexp(-1)
    shares = (scores - torch.logaddexp(lse, sink.double())[..., None]).exp().nan_to_num(0)
    return shares @ keys[..., :512], scores.amax(-1), lse.masked_fill(lse.isneginf(), torch.inf)


def decode_source(format, by_request, context, k, page_size, with_lengths):
    """FlashMLA's three arguments for one cache; then each row's keys, and which of them count."""
    requests, pages = by_request[0], -(-context // page_size)
    width, dim = (656, 576) if format == "fp8_ds_mla" else (584, 512)
    stride = (page_size + 1) * 656 if format == "fp8_ds_mla" else -(-page_size * 584 // 576) * 576
    memory = torch.full((requests * pages, stride), 0xFF, dtype=torch.uint8).view(E4M3)
    plane = memory[:, : page_size * width].view(-1, page_size, 1, width)
    cache = so.PagedCache(format, plane)

    seq_lens = torch.randint(-context // 4, context + 1, (requests, 1))
    seq_lens[0] = context
    picks = distinct_picks(seq_lens.expand(by_request), k)
    slots = torch.where(picks < 0, -1, picks + torch.arange(requests)[:, None, None] * pages * page_size).int()
    lengths = torch.randint(0, k + 1, (requests,), dtype=torch.int32) if with_lengths else None
    is_valid = (slots >= 0) & (torch.arange(k) < (lengths[:, None, None] if with_lengths else k))
    used = slots[is_valid].unique()
    oracle.store(cache, torch.randn(len(used), dim) / 10, used)
    return (plane, scattered(slots), lengths), so.gather(cache, slots, backend="torch"), is_valid


@pytest.mark.parametrize("sources", ["v32", "v4", "v4+lengths", "v4+extra+lengths"])
@pytest.mark.parametrize(
    ("requests", "rows_each", "heads", "context", "k", "page_size"),
    [
        (4, 1, 64, 512, 64, 2),
        (4, 3, 128, 650, 576, 53),
        (74, 3, 64, 512, 64, 69),
        (74, 1, 128, 1024, 576, 61),
        (321, 1, 128, 512, 64, 64),
        (4, 3, 64, 2046, 2048, 576),
    ],
)
def test_sparse_decoding(device, sources, requests, rows_each, heads, context, k, page_size):
    by_request = (requests if device == "cuda" else 2, rows_each if device == "cuda" else 1)
    format, dim = ("fp8_ds_mla", 576) if sources == "v32" else ("fp8_ds_v4", 512)
    (plane, slots, lengths), keys, is_valid = decode_source(
        format, by_request, context, k, page_size, "lengths" in sources
    )
    extra_plane = extra_slots = extra_lengths = None
    if "extra" in sources:
        (extra_plane, extra_slots, extra_lengths), *more = decode_source(format, by_request, 650, 576, 53, True)
        keys, is_valid = torch.cat((keys, more[0]), 2), torch.cat((is_valid, more[1]), 2)
    q, sink, scale = scattered(torch.randn(*by_request, heads, dim).clamp(-1, 1)), mixed_sink(heads), dim**-0.55
    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q, plane, None, None, 512, *flash_mla.get_mla_metadata(), scale, False, True),
        *(slots, sink, extra_plane, extra_slots, lengths, extra_lengths),
    )
    want, _, want_lse = plain_attention(q, keys, is_valid, scale, sink)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_near(out, want.bfloat16(), 1e-3, 2.01 / 128, 5e-6)
    assert_near(lse, want_lse.transpose(1, 2), 1e-6, 8.01 / 65536)


@pytest.mark.parametrize(("dim", "heads"), [(512, 64), (576, 128)])
@pytest.mark.parametrize("with_lengths", [False, True])
@pytest.mark.parametrize(
    ("rows", "num_keys", "k"), [(1, 128, 128), (62, 1521, 512), (213, 95, 128), (213, 1592, 384), (9, 64, 8192)]
)
def test_sparse_prefill(device, dim, heads, with_lengths, rows, num_keys, k):
    rows = rows if device == "cuda" else min(rows, 2)
    q, kv = scattered(torch.randn(rows, heads, dim) / 10 + 0.04), scattered(torch.randn(num_keys, 1, dim) / 10 - 0.03)
    picks = distinct_picks(torch.full((rows,), num_keys), k)
    picks[1::7] = -1
    fillers = torch.tensor((*INVALID, num_keys), dtype=torch.int32)[torch.randint(5, picks.shape)]
    lengths = torch.randint(0, k + 1, (rows,), dtype=torch.int32) if with_lengths else None
    indices, sink = scattered(torch.where(picks < 0, fillers, picks)[:, None]), mixed_sink(heads)
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.5, attn_sink=sink, topk_length=lengths)
    is_valid = (picks >= 0) & (torch.arange(k) < (lengths[:, None] if with_lengths else k))
    want = plain_attention(q, kv[picks, 0], is_valid, 0.5, sink)
    assert (out.dtype, largest.dtype, lse.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_near(out, want[0], 8e-4, 3.01 / 128, 7e-6)
    assert_near(largest, want[1], 1e-6, 2.01 / 65536)
    assert_near(lse, want[2], 1e-6, 2.01 / 65536)


def quantized_keys(*shape):
    """With scales that are no powers of two."""
    keys = torch.randn(shape, dtype=torch.float32)
    scales = keys.abs().amax(-1) / 448
    return (keys / scales[..., None]).to(E4M3), scales


def plain_logits(q, weights, keys):
    return torch.stack([each.double() @ (row.double() @ keys.mT).relu() for row, each in zip(q, weights, strict=True)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "dim"), [(64, 128), (32, 64), (8, 32)])
def test_packed_logits(device, dtype, heads, dim):
    rows, num_keys = (130, 4096) if device == "cuda" else (6, 300)
    q, weights = torch.randn(rows, heads, dim).to(E4M3), scattered(torch.randn(rows, heads, dtype=dtype))
    values, scales = quantized_keys(num_keys, dim)
    ends = torch.arange(rows, dtype=torch.int32)
    ends[rows // 2 :] += num_keys - rows  # a context-parallel rank's two pieces; the first row sees nothing
    got = deep_gemm.fp8_fp4_mqa_logits((q, None), (values, scales), weights, 0 * ends, ends, logits_dtype=dtype)
    seen = torch.arange(num_keys) < ends[:, None]
    assert got.dtype == dtype and got.isneginf().equal(~seen)
    assert dissimilarity(got[seen], plain_logits(q, weights, values.double() * scales[:, None])[seen]) < 5e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows_each", "heads", "dim", "page_size"), [(1, 64, 128, 64), (2, 32, 64, 32), (6, 16, 32, 128), (4, 64, 128, 53)]
)
def test_paged_logits(device, dtype, rows_each, heads, dim, page_size):
    requests, pages = (9, 70) if device == "cuda" else (2, 3)
    q = torch.randn(requests, rows_each, heads, dim).to(E4M3)
    weights = scattered(torch.randn(requests * rows_each, heads, dtype=dtype))
    values, scales = quantized_keys(requests * pages, page_size, dim)
    cache = torch.cat((values.view(torch.uint8).flatten(1), scales.view(torch.uint8)), 1).view(
        -1, page_size, 1, dim + 4
    )
    table = torch.randperm(requests * pages, dtype=torch.int32).view(requests, pages)
    lengths = torch.randint(0, pages * page_size + 1, (requests, rows_each), dtype=torch.int32).sort().values
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, page_size, deep_gemm.get_num_sms())
    width = 111 * 1024  # more than the table holds
    got = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, table, schedule, width, False, dtype)
    keys = (values.double() * scales[..., None])[table].flatten(1, 2)
    want = torch.cat(list(map(plain_logits, q, weights.unflatten(0, (requests, -1)), keys)))
    seen = torch.arange(pages * page_size) < lengths.view(-1, 1)
    assert got.dtype == dtype and got.shape == (requests * rows_each, width)
    assert dissimilarity(got[:, : pages * page_size][seen], want[seen]) < 5e-6
