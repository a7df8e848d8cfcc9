import pytest
import torch

import sieveops as so
from sieveops.compat import deep_gemm

E4M3 = torch.float8_e4m3fn


def queries(*shape):
    return torch.randn(*shape, 128).to(E4M3), torch.randn(shape).flatten(0, -2)


def keys(*shape):
    return torch.randn(*shape, 128).to(E4M3), torch.rand(shape) + 0.5


def packed_inputs(rows=9, heads=12, num_keys=700):
    q, weights = queries(rows, heads)
    starts = torch.randint(0, num_keys - 300, (rows,), dtype=torch.int32)
    ends = starts + torch.randint(1, 301, (rows,), dtype=torch.int32)
    ends[0] = starts[0]
    return q, keys(num_keys), weights, starts, ends


def paged_inputs(requests=3, rows_each=2, heads=12, page_size=64, width=600):
    """The call's arguments up to the table, and each request's keys in order."""
    q, weights = queries(requests, rows_each, heads)
    pages = -(-width // page_size)
    values, scales = keys(requests * pages, page_size)
    cache = torch.cat([values.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1).view(-1, page_size, 1, 132)
    table = torch.randperm(requests * pages).int().view(requests, pages)
    lengths = torch.randint(1, width + 1, (requests, rows_each), dtype=torch.int32).sort().values
    in_order = (values.double() * scales[..., None])[table].flatten(1, 2)[:, :width]
    return [q, cache, weights, lengths, table], in_order


def reference(q, weights, key_rows):
    dots = q.double() @ key_rows.transpose(-1, -2)
    return (dots.relu().flatten(0, -3) * weights[..., None]).sum(1)


def assert_logits(got, want, seen, clean, dtype=torch.float32):
    assert got.dtype == dtype and got.shape == want.shape and got.stride(0) * dtype.itemsize % 1024 == 0
    margin = 2e-3 * float(want[seen].abs().max())
    torch.testing.assert_close(got[seen].double(), want[seen].double(), atol=margin, rtol=torch.finfo(dtype).eps)
    assert not clean or got[~seen].isneginf().all()


def between(starts, ends, width):
    return (torch.arange(width) >= starts[:, None]) & (torch.arange(width) < ends[:, None])


@pytest.mark.parametrize("clean", [True, False])
def test_packed_columns_are_key_indices(device, clean):
    q, kv, weights, starts, ends = arguments = packed_inputs()
    want = reference(q, weights, kv[0].double() * kv[1][:, None])
    assert_logits(deep_gemm.fp8_mqa_logits(*arguments, clean), want, between(starts, ends, 700), clean)
    by_name = deep_gemm.fp8_mqa_logits(q=q, kv=kv, weights=weights, ks=starts, ke=ends)
    assert_logits(by_name, want, between(starts, ends, 700), True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("clean", [True, False])
def test_packed_bounds_may_be_long_reversed_or_outside_the_keys(device, dtype, clean):
    bounds = [(0, 9000), (1, 9000), (4097, 8193), (5, 4), (-7, 30), (8990, 2**31 - 1), (9001, 9005), (3, -(2**31))]
    (q, weights), kv, (starts, ends) = queries(len(bounds), 2), keys(9000), torch.tensor(bounds).T
    got = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, clean, 0, dtype)
    want = reference(q, weights, kv[0].double() * kv[1][:, None])
    assert_logits(got, want, between(starts, ends, 9000), clean, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compressed_columns_count_from_the_start(device, dtype):
    q, kv, weights, starts, ends = packed_inputs()
    want = reference(q, weights, kv[0].double() * kv[1][:, None]).gather(1, starts[:, None] + torch.arange(300))
    seen = between(0 * starts, ends - starts, 300)
    got = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, False, 300, dtype)
    assert_logits(got, want, seen, False, dtype)
    assert_logits(deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, 300), want, seen, False)


@pytest.mark.parametrize(("rows_each", "page_size"), [(1, 64), (2, 2), (3, 53), (5, 576)])
@pytest.mark.parametrize("one_length_a_request", [False, True])
def test_paged(device, rows_each, page_size, one_length_a_request):
    arguments, key_rows = paged_inputs(rows_each=rows_each, page_size=page_size)
    lengths = arguments[3]
    if one_length_a_request:
        arguments[3] = lengths[:, -1].contiguous()
        lengths = arguments[3][:, None] - rows_each + 1 + torch.arange(rows_each)
    want, seen = reference(arguments[0], arguments[2], key_rows[:, None]), torch.arange(600) < lengths.view(-1, 1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(arguments[3], page_size, deep_gemm.get_num_sms())
    assert schedule.shape == (deep_gemm.get_num_sms() + 1, 2) and schedule.dtype == torch.int32
    assert_logits(deep_gemm.fp8_paged_mqa_logits(*arguments, schedule, 600, True), want, seen, True)
    q, *rest = arguments
    got = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *rest, schedule, 600, logits_dtype=torch.bfloat16)
    assert_logits(got, want, seen, False, torch.bfloat16)


@pytest.mark.parametrize("width", [1, 2, 300])
@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda width, schedule: ((width,), {}), torch.float32),
        (lambda width, schedule: ((width,), {"logits_dtype": torch.bfloat16}), torch.bfloat16),
        (lambda width, schedule: ((width, torch.bfloat16, schedule), {}), torch.bfloat16),
        (lambda width, schedule: ((width, schedule), {}), torch.float32),
        (lambda width, schedule: ((), {"max_seqlen_k": width, "schedule_meta": schedule}), torch.float32),
        (lambda width, schedule: ((0, width, torch.bfloat16, schedule), {}), torch.bfloat16),
    ],
    ids=["2.8", "vllm", "vllm-positional", "sglang", "by-name", "before-2.8"],
)
def test_packed_arguments_in_each_release_s_order(device, width, build, dtype):
    q, kv, weights, starts, ends = packed_inputs()
    ends = ends.clamp(max=starts + width)
    rest, named = build(width, deep_gemm.get_mqa_logits_metadata(starts, ends, 700, 12))
    got = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, *rest, **named)
    want = reference(q, weights, kv[0].double() * kv[1][:, None]).gather(1, starts[:, None] + torch.arange(width))
    assert_logits(got, want, between(0 * starts, ends - starts, width), False, dtype)


@pytest.mark.parametrize(
    ("rest", "named"), [((True,), {}), ((1, 0), {}), ((1,), {"max_seqlen_k": 0}), ((), {"clean_logits": 1})]
)
def test_a_flag_of_1_is_no_width(rest, named):
    arguments = packed_inputs()
    assert deep_gemm.fp8_fp4_mqa_logits(*arguments, *rest, **named).equal(deep_gemm.fp8_mqa_logits(*arguments))


def test_sglang_s_names_for_the_older_order(device):
    q, kv, weights, starts, ends = packed_inputs()
    schedule, weights = deep_gemm.get_mqa_logits_metadata_legacy(starts, ends, 700, 12), weights.bfloat16()
    got = deep_gemm.fp8_fp4_mqa_logits_legacy(q, kv, weights, starts, ends, False, 0, torch.bfloat16, schedule)
    want = reference(q, weights, kv[0].double() * kv[1][:, None])
    assert_logits(got, want, between(starts, ends, 700), False, torch.bfloat16)


@pytest.mark.parametrize(
    ("rest", "dtype"),
    [
        (("indices",), torch.float32),
        ((None,), torch.float32),
        ((torch.bfloat16,), torch.bfloat16),
        ((torch.bfloat16, "indices"), torch.bfloat16),
        ((False, torch.bfloat16, "indices"), torch.bfloat16),
    ],
)
def test_paged_arguments_in_each_release_s_order(device, rest, dtype):
    (q, cache, weights, lengths, table), key_rows = paged_inputs(rows_each=1)
    rest = [torch.arange(3, dtype=torch.int32) if each == "indices" else each for each in rest]
    got = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, table, None, 600, *rest)
    assert_logits(got, reference(q, weights, key_rows[:, None]), torch.arange(600) < lengths, False, dtype)


def mx(kind, *shape):
    """An operand with block scales, as `(values, int32 scales)`, and its float64 values."""
    exponents = torch.full((*shape, 4), 127) if kind == "unit" else torch.randint(123, 130, (*shape, 4))
    values = exact = torch.randn(*shape, 128).to(E4M3)
    if kind == "fp4":
        codes, magnitudes = torch.randint(16, (*shape, 128)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.int8)
        exact = torch.cat([magnitudes, -magnitudes])[codes]
    exact = exact.double() * (2.0 ** (exponents - 127)).repeat_interleave(32, -1)
    return (values, exponents.to(torch.uint8).view(torch.int32)[..., 0]), exact


def mx_paged(kind, requests, pages, page_size=64):
    """A cache, its table, and each request's keys in order."""
    (values, scales), exact = mx(kind, requests * pages, page_size)
    cache = torch.cat([values.view(torch.uint8).flatten(1), scales.contiguous().view(torch.uint8)], 1)
    table = torch.randperm(requests * pages).int().view(requests, pages)
    return cache.view(requests * pages, page_size, 1, -1), table, exact[table].flatten(1, 2)


MX_KINDS = ["unit", "fp8", "fp4"]


@pytest.mark.parametrize("kind", MX_KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [0, 800])
def test_packed_with_block_scales(device, kind, dtype, width):
    (q, exact_q), (kv, exact_keys), weights = mx(kind, 9, 12), mx(kind, 700), torch.randn(9, 12, dtype=dtype)
    *_, starts, ends = packed_inputs()
    ends[1] = 703  # past the keys
    got = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, starts, ends, True, width)
    want, seen = reference(exact_q, weights, exact_keys), between(starts, ends, 700)
    if width:
        columns = starts[:, None] + torch.arange(width)
        want, seen = want.gather(1, columns.clamp(max=699)), columns < ends.clamp(max=700)[:, None]
    assert_logits(got, want, seen, True, dtype)


@pytest.mark.parametrize("kind", MX_KINDS)
@pytest.mark.parametrize(("named", "dtype"), [({}, torch.bfloat16), ({"logits_dtype": torch.float32}, torch.float32)])
def test_paged_with_block_scales(device, kind, named, dtype):
    (q, exact_q), (cache, table, key_rows) = mx(kind, 3, 2, 12), mx_paged(kind, 3, 4)
    weights, lengths = torch.randn(6, 12).bfloat16(), torch.randint(1, 257, (3, 2), dtype=torch.int32)
    got = deep_gemm.fp8_fp4_paged_mqa_logits(q, cache, weights, lengths, table, None, 256, **named)
    want = reference(exact_q, weights, key_rows[:, None])
    assert_logits(got, want, torch.arange(256) < lengths.view(-1, 1), False, dtype)


def some_blocks(first, last, size, pad):
    """Up to 16 ascending blocks for each row, with the one that holds its last key; `pad` None repeats that one."""
    rows = []
    for low, high in zip((first // size).tolist(), (last // size).tolist(), strict=True):
        blocks = [*sorted((low + torch.randperm(max(high - low, 0))[:15]).tolist()), high]
        rows.append(blocks + [high if pad is None else pad] * (16 - len(blocks)))
    return torch.tensor(rows, dtype=torch.int32)


def assert_block_logits(got, dense, keys, seen):
    want = dense.gather(1, keys.clamp(0, dense.shape[1] - 1))
    assert got.dtype == torch.bfloat16 and got.is_contiguous() and got.isneginf().equal(~seen)
    torch.testing.assert_close(got[seen].double(), want[seen], atol=2e-3 * float(want.abs().max()), rtol=2**-7)


@pytest.mark.parametrize("kind", MX_KINDS[1:])
@pytest.mark.parametrize(("size", "unaligned"), [(8, True), (16, True), (8, False)])
def test_packed_sparse_logits(device, monkeypatch, kind, size, unaligned):
    monkeypatch.setattr(deep_gemm._sparse_logits, "_MOST_CELLS", 600)  # several runs of rows
    (q, exact_q), (kv, exact_keys), weights = mx(kind, 9, 12), mx(kind, 700), torch.randn(9, 12).bfloat16()
    *_, starts, ends = packed_inputs()
    starts = starts if unaligned else starts // size * size
    shifts = starts % size
    blocks = some_blocks(starts, ends - 1 - shifts, size, None)
    metadata = deep_gemm.get_sparse_mqa_logits_metadata(starts, ends, 700, blocks, q[0].dtype, size, unaligned)
    got = deep_gemm.fp8_fp4_sparse_mqa_logits(q, kv, weights, metadata, 16, size, use_unaligned_ks=unaligned)
    keys = (blocks[..., None] * size + torch.arange(size)).flatten(1) + shifts[:, None]
    seen = (keys >= starts[:, None]) & (keys < ends[:, None])
    assert_block_logits(got, reference(exact_q, weights, exact_keys), keys, seen)


@pytest.mark.parametrize("kind", MX_KINDS[1:])
@pytest.mark.parametrize("pad", [None, 2**31 - 1], ids=["vllm", "sglang"])
def test_paged_sparse_logits(device, kind, pad):
    (q, exact_q), (cache, table, key_rows) = mx(kind, 5, 1, 12), mx_paged(kind, 5, 4)
    weights, lengths = torch.randn(5, 12).bfloat16(), torch.tensor([1, 8, 9, 130, 256], dtype=torch.int32)
    blocks, requests = some_blocks(0 * lengths, lengths - 1, 8, pad), torch.arange(5, dtype=torch.int32)
    metadata = deep_gemm.get_paged_sparse_mqa_logits_metadata(lengths, table, requests, 64, blocks, q[0].dtype, 8)
    got = deep_gemm.fp8_fp4_paged_sparse_mqa_logits(q, cache, weights, metadata, 16, 8)
    keys = (blocks[..., None].long() * 8 + torch.arange(8)).flatten(1)
    assert_block_logits(got, reference(exact_q, weights, key_rows[:, None]), keys, keys < lengths[:, None])
    with pytest.raises(ValueError, match="metadata must come from this module's get_paged_sparse"):
        deep_gemm.fp8_fp4_paged_sparse_mqa_logits(q, cache, weights, metadata[1:], 16, 8)


def test_the_number_of_multiprocessors_can_be_set():
    usual = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(7)
    assert deep_gemm.get_num_sms() == 7
    deep_gemm.set_num_sms(0)
    assert deep_gemm.get_num_sms() == usual


def test_no_rows():
    q, kv, weights, starts, ends = packed_inputs()
    assert deep_gemm.fp8_mqa_logits(q[:0], kv, weights[:0], starts[:0], ends[:0]).shape == (0, 700)
    assert deep_gemm.fp8_fp4_mqa_logits(
        mx("fp8", 0, 12)[0], mx("fp8", 0)[0], weights[:0], starts[:0], ends[:0], 5
    ).shape == (0, 5)


def test_it_follows_overrides():
    with so.use_backend("deep_gemm"), pytest.raises(so.UnsupportedError, match="use_backend"):
        deep_gemm.fp8_mqa_logits(*packed_inputs())


def test_it_compiles_whole():
    arguments = (*paged_inputs()[0], None, 600, True)
    compiled = torch.compile(deep_gemm.fp8_paged_mqa_logits, fullgraph=True, backend="aot_eager")
    assert compiled(*arguments).equal(deep_gemm.fp8_paged_mqa_logits(*arguments))


def test_what_is_not_covered_says_so():
    q, *rest = packed_inputs()
    with pytest.raises(ValueError, match=r"q\[0\] must be 64 wide in torch.int8"):
        deep_gemm.fp8_fp4_mqa_logits((q.view(torch.int8), torch.ones(9, 12).int()), *rest)
    with pytest.raises(ValueError, match=r"q\[1\] must have shape \[9, 12\]"):
        deep_gemm.fp8_fp4_mqa_logits((q, torch.ones(9).int()), *rest)
    with pytest.raises(TypeError, match="max_seqlen_k must be an int"):
        deep_gemm.fp8_fp4_mqa_logits(q, *rest, False, 300.0)
    with pytest.raises(AttributeError, match="sparse attention only"):
        _ = deep_gemm.fp8_gemm_nt


@pytest.mark.parametrize(("place", "name"), [(1, "kv_cache"), (2, "weights"), (3, "context_lens"), (4, "block_table")])
def test_a_wrong_shape_is_named(place, name):
    arguments, _ = paged_inputs()
    arguments[place] = arguments[place][..., 1:] if place == 1 else arguments[place][1:]
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        deep_gemm.fp8_paged_mqa_logits(*arguments, None, 600)


@pytest.mark.sm90
@pytest.mark.parametrize(("clean", "max_seqlen_k"), [(True, 0), (False, 0), (False, 300)])
def test_packed_matches_the_original(clean, max_seqlen_k):
    original = pytest.importorskip("deep_gemm")
    with torch.device("cuda"):
        *_, starts, ends = arguments = packed_inputs(rows=300, heads=64)
        seen = between(0 * starts, ends - starts, 300) if max_seqlen_k else between(starts, ends, 700)
    got, want = (each.fp8_mqa_logits(*arguments, clean, max_seqlen_k) for each in (deep_gemm, original))
    assert_logits(got, want, seen, clean)
    assert not clean or want[~seen].isneginf().all()


@pytest.mark.sm90
@pytest.mark.parametrize("rows_each", [1, 2])
def test_paged_matches_the_original(rows_each):
    original = pytest.importorskip("deep_gemm")
    with torch.device("cuda"):
        arguments, _ = paged_inputs(requests=20, rows_each=rows_each, heads=64, width=5000)
        seen = torch.arange(5000) < arguments[3].view(-1, 1)
    results = []
    for module in (deep_gemm, original):
        schedule = module.get_paged_mqa_logits_metadata(arguments[3], 64, module.get_num_sms())
        results.append((schedule.shape, module.fp8_paged_mqa_logits(*arguments, schedule, 5000, False)))
    assert results[0][0] == results[1][0]
    assert_logits(results[0][1], results[1][1], seen, False)
