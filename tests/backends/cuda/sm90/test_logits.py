"""The Hopper logits kernel's own paths: block shapes, segments, shares and runs of rows."""

import itertools

import pytest
import torch

import sieveops as so
from sieveops.conformance import compare

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]
BACKEND = "cuda_sm90"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def queries(rows, heads=64, dim=128):
    q = torch.randn(rows, heads, dim, device="cuda").to(torch.float8_e4m3fn)
    return q, torch.randn(rows, heads, device="cuda")


def filled(pages, page_size=64, format="fp8_index", dim=128):
    cache = so.PagedCache.zeros(format, pages, page_size, dim=dim, device="cuda")
    slots = torch.arange(cache.num_slots, device="cuda")
    so.store(cache, torch.randn(len(slots), dim, device="cuda") * (1 + slots[:, None] % 7), slots, backend="torch")
    return cache


def table_for(cache, requests, longest):
    shape = (requests, -(-longest // cache.page_size))
    return torch.randint(cache.num_pages, shape, dtype=torch.int32, device="cuda")


def checked(q, weights, cache, batch, out_dtype=torch.float32):
    """The logits, written inside a guard at an odd offset and held against the oracle."""
    guard = torch.full((len(q) + 2, batch.width(cache) + 3), 7.0, dtype=out_dtype, device="cuda")
    out = guard[1:-1, 1:-2].fill_(torch.nan)
    so.indexer_logits(q, weights, cache, batch, out_dtype=out_dtype, out=out, backend=BACKEND)
    logits = out.clone()
    compare.verify(so.indexer_logits, logits, q, weights, cache, batch, out_dtype=out_dtype)
    out.fill_(7.0)
    assert (guard == 7).all()
    return logits


@pytest.mark.parametrize("rows_each", [1, 2, 3, 4, 5, 16, 17, 70])
@pytest.mark.parametrize("heads", [1, 16, 24, 32, 33, 64])
def test_rows_and_heads(rows_each, heads):
    cache, lengths = filled(40), [700, 0, 1, 129, 2500, 64]
    batch = so.Batch.causal(ints(lengths), table_for(cache, len(lengths), 2500))
    checked(*queries(len(lengths) * rows_each, heads), cache, batch)


@pytest.mark.parametrize("page_size", [1, 2, 3, 16, 32, 48, 128, 256])
@pytest.mark.parametrize(
    ("format", "dim"),
    [
        ("fp8_index_split", 128),
        ("fp8_index_split", 32),
        ("fp8", 64),
        ("fp8_index", 128),
        ("fp8_index", 64),
        ("fp8_index_ue8m0", 128),
    ],
)
def test_pages_and_formats(page_size, format, dim):
    cache = filled(900 // page_size, page_size, format, dim)
    batch = so.Batch(ints([1000, 333, -5, 5000]), table_for(cache, 2, 1000))
    checked(*queries(4, dim=dim), cache, batch)


@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize(("rows", "heads"), [(1, 64), (3, 32), (300, 16)])
@pytest.mark.parametrize("spread", [2, 40])
def test_keys_whose_groups_differ_in_scale_leave_their_neighbours_bits(page_size, rows, heads, spread):
    cache, scoring = filled(2048 // page_size, page_size, "fp8_index_ue8m0"), queries(rows, heads)
    batch = so.Batch.causal(ints([2048]), torch.arange(cache.num_pages, device="cuda")[None])
    before = checked(*scoring, cache, batch)
    is_changed = torch.rand(2048, device="cuda") < torch.linspace(-0.2, 0.3, 2048, device="cuda")
    shifts = torch.randint(-spread, spread, (2048, 4), device="cuda") * is_changed[:, None]
    scales = cache.fields.scales
    scales.copy_(scales + shifts.view(scales.shape))
    assert torch.equal(checked(*scoring, cache, batch)[:, ~is_changed], before[:, ~is_changed])


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "heads"), [(2, 64), (40, 32), (3, 8)])
def test_narrow_outputs_saturate_and_mask(out_dtype, rows, heads):
    cache, (q, weights) = filled(20), queries(rows, heads)
    table = table_for(cache, 1, 1000)
    table[0, 3], table[0, 5] = -1, 20
    checked(q, weights * 300, cache, so.Batch.causal(ints([900]), table), out_dtype)


@pytest.mark.parametrize("counts", [[1, 3, 0, 2, 4, 1], [1, 200, 0, 1, 37, 2], [1] * 50 + [30]])
@pytest.mark.parametrize("compress_ratio", [1, 4])
def test_ragged_batches_with_padding_rows(counts, compress_ratio):
    cache, bounds = filled(64), ints(list(itertools.accumulate(counts, initial=2)))
    seq_lens = torch.randint(0, 3000, (len(counts),), dtype=torch.int32, device="cuda")
    table = table_for(cache, len(counts), 3000)
    batch = so.Batch.causal(seq_lens, table, cu_seqlens_q=bounds, compress_ratio=compress_ratio)
    checked(*queries(sum(counts) + 5), cache, batch)


@pytest.mark.parametrize("run", [1, 3, 50])
def test_packed_keys_with_runs_of_equal_starts(run):
    cache, rows = filled(3000, 1, "fp8_index_split"), 150
    starts = torch.randint(-200, 2900, (rows // run,), dtype=torch.int32, device="cuda").repeat_interleave(run)
    lengths = torch.randint(0, 600, (rows,), dtype=torch.int32, device="cuda")
    checked(*queries(rows), cache, so.Batch(lengths, starts=starts, max_length=500))


@pytest.mark.parametrize("heads", [12, 32, 64])
def test_bits_do_not_depend_on_the_batch(heads):
    cache, (q, weights) = filled(100), queries(75, heads)
    table, lengths = table_for(cache, 1, 6000), ints([6000] * 75)
    together = checked(q, weights, cache, so.Batch(lengths, table))
    apart = so.indexer_logits(q, weights, cache, so.Batch(lengths, table.repeat(75, 1)), backend=BACKEND)
    assert torch.equal(together, apart)


@pytest.mark.parametrize(
    ("requests", "rows_each", "longest"), [(70000, 1, 64), (700, 2, 5000), (3, 300, 9000), (256, 2, 20000)]
)
def test_shares_that_span_many_tiles_and_segments(requests, rows_each, longest):
    cache = filled(200)
    lengths = torch.randint(-longest // 4, longest + 1, (requests * rows_each,), dtype=torch.int32, device="cuda")
    checked(*queries(len(lengths), 20), cache, so.Batch(lengths, table_for(cache, requests, longest)))


@pytest.mark.parametrize("changed", ["lengths", "table", "bounds"])
def test_inputs_that_the_previous_kernel_is_still_writing(changed):
    """The decode kernel plans before `topk`, which writes one of its inputs here, has finished."""
    cache, (q, weights), width = filled(200), queries(8), 1 << 17
    inputs = {"lengths": ints([9000, 70, 0, 4000]), "table": table_for(cache, 4, 9000), "bounds": ints([0, 1, 4, 6, 8])}
    batch = so.Batch.causal(inputs["lengths"], inputs["table"], cu_seqlens_q=inputs["bounds"])
    cells = inputs[changed].view(-1, 1)
    scores = torch.zeros(len(cells), width, device="cuda").scatter_(1, cells.long(), 1.0)
    want = checked(q, weights, cache, batch)

    graph = torch.cuda.CUDAGraph()
    so.topk(scores, 1, backend=BACKEND)
    with torch.cuda.graph(graph):
        so.topk(scores, 1, out=cells, backend=BACKEND)
        got = so.indexer_logits(q, weights, cache, batch, backend=BACKEND)
    for stale in (0, 3, 2**31 - 1):
        cells.fill_(stale)
        got.fill_(torch.nan)
        graph.replay()
        assert torch.equal(got, want)


def test_unaligned_queries_and_strided_pages():
    pool = torch.full((30, 3, 64, 132), 0xFF, dtype=torch.uint8, device="cuda")
    pool[:, 1] = filled(30).planes[0]
    cache, (q, weights) = so.PagedCache("fp8_index", pool[:, 1]), queries(6, 40, 131)
    checked(q[:, 1:, 3:], weights[:, 1:], cache, so.Batch.causal(ints([800, 65]), table_for(cache, 2, 800)))


@pytest.mark.parametrize("rows", [12, 300])
def test_garbage_bounds_and_tables_stay_inside_the_output(rows):
    def garbage(*shape):
        wild = torch.randint(-(2**31), 2**31, shape, device="cuda")
        return torch.where(wild % 4 == 0, wild, wild % rows).int()

    cache, (q, weights) = filled(10), queries(rows)
    guard = torch.full((rows + 2, 642), 7.0, device="cuda")
    for _ in range(20):
        batch = so.Batch.causal(garbage(9), garbage(9, 10), cu_seqlens_q=garbage(10))
        so.indexer_logits(q, weights, cache, batch, out=guard[1:-1, 1:-1], backend=BACKEND).fill_(7.0)
        assert (guard == 7).all()


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("return_scores", [False, True])
@pytest.mark.parametrize("workspace_rows", [0, 7, 40])
def test_indexer_topk_in_runs_of_rows(ragged, return_scores, workspace_rows):
    cache, (q, weights) = filled(50), queries(99)
    bounds = ints([1, 60, 61, 97]) if ragged else None
    batch = so.Batch.causal(ints([3000, 90, 270]), table_for(cache, 3, 3072), cu_seqlens_q=bounds)
    arguments, options = (q, weights, cache, batch, 256), {"return_scores": return_scores, "backend": BACKEND}
    whole = so.indexer_topk(*arguments, **options)
    compare.verify(so.indexer_topk, whole, *arguments, **options)
    in_runs = so.indexer_topk(*arguments, max_workspace_bytes=workspace_rows * 3072 * 4, **options)
    torch.testing.assert_close(in_runs, whole, rtol=0, atol=0)
