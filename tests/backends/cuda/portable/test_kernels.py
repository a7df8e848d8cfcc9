"""The portable CUDA kernels' own seams: chunk edges, alignment, tiles and passes. Conformance covers the contract."""

import pytest
import torch

import sieveops as so
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops._ops.localize import localize
from sieveops.conformance import compare, oracle
from sieveops.dcp import Shard

pytestmark = pytest.mark.gpu

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
LAYOUTS = [(name, dim) for name, spec in FORMATS.items() for dim in spec.dims or (576, 13)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check(op, *args, **kwargs):
    result = op(*args, **kwargs, backend="cuda")
    compare.verify(op, result, *args, **kwargs)
    return result


def ints(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32, device="cuda")


def noise(*shape, dtype, shift=0):
    """Rows of very different sizes, which begin `shift` elements past an aligned address."""
    sizes = 10.0 ** torch.empty(*shape[:-1], 1, device="cuda").uniform_(-6, 3)
    return (torch.randn(*shape[:-1], shape[-1] + shift, device="cuda") * sizes).to(dtype)[..., shift:]


def dirty_cache(name, dim, page_size):
    cache = so.PagedCache.zeros(name, 120 // page_size, page_size, dim=dim, device="cuda")
    for plane in cache.planes:
        plane.view(torch.uint8).fill_(0x21)
    if name == "fp8":
        cache.planes[1].fill_(0.37)
    return cache


@pytest.mark.parametrize(("name", "dim"), LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "shift", "page_size", "cut"),
    [(torch.bfloat16, 0, 8, None), (torch.float16, 1, 3, 11), (torch.float32, 0, 1, -8), (torch.float32, 3, 8, 0)],
)
def test_store_writes_the_oracles_bytes_and_gather_reads_them(name, dim, dtype, shift, page_size, cut):
    ours, theirs = dirty_cache(name, dim, page_size), dirty_cache(name, dim, page_size)
    slots = torch.randperm(130, device="cuda")[:101].to(torch.int64 if shift else torch.int32) - 5
    rows = noise(101, dim, dtype=dtype, shift=shift)
    rows[7] = 0
    rows[8:12] = rows[8:12].clamp(-1, 1)
    rows[8:12, 0] = torch.tensor([448.0, 448.00003, 1.75, 127.0])
    values, rope = (rows, None) if cut is None else (rows[:, :cut], rows[:, cut:].clone())
    so.store(ours, values, slots, rope=rope, backend="cuda")
    oracle.store(theirs, values, slots, rope=rope)
    for got, want in zip(ours.planes, theirs.planes, strict=True):
        compare.same_bits(got, want)
    check(so.gather, ours, slots, dtype=dtype, out=noise(101, dim, dtype=dtype, shift=shift))


def test_store_zeroes_a_missing_rope_and_skips_slots_that_would_wrap():
    cache = dirty_cache("fp8_ds_mla", 576, 8)
    slots = torch.tensor([2**32 + 1, 2, -(2**32) + 3], device="cuda")
    so.store(cache, torch.ones(3, 512, device="cuda"), slots, backend="cuda")
    records = cache.planes[0].view(-1, 656)
    assert (records[2, 528:] == 0).all()
    assert (records != 0x21).any(1).nonzero().flatten().tolist() == [2]


@pytest.mark.parametrize(("width", "interleaved"), [(128, False), (512, True)])
def test_a_transformed_rows_bits_depend_neither_on_its_alignment_nor_on_the_batch(width, interleaved):
    x, positions = noise(1100, 37, width, dtype=torch.bfloat16), ints(0, 9, 1100)
    weight, table = torch.randn(2, 9, width, device="cuda")

    def transform(x, positions):
        rotary = so.Rotary(table[:, :64], positions, interleaved=interleaved)
        return so.transform(x, norm=so.Norm(*weight[:2], center=True), rotary=rotary, hadamard=True, backend="cuda")

    shifted = torch.nn.functional.pad(x[-3:], (1, 0))[..., 1:]
    compare.same_bits(transform(shifted, positions[-3:]), transform(x, positions)[-3:])


def test_a_rotation_follows_positions_that_the_kernel_before_it_writes():
    """The kernel reads a position early, and so may see the one that was there before."""
    x, table = torch.randn(64, 16, 64, device="cuda").bfloat16(), torch.randn(5000, 64, device="cuda")
    positions, lengths = ints(0, 1, 64, 1), ints(1, 5000, 50, 64)
    rotary, results = so.Rotary(table, positions[:, 0]), []
    so.window_indices(lengths[0], 1, out=positions, backend="cuda")
    so.transform(x, rotary=rotary, backend="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for each in lengths:
            so.window_indices(each, 1, out=positions, backend="cuda")
            results.append(so.transform(x, rotary=rotary, backend="cuda"))
    graph.replay()
    for each, result in zip(lengths, results, strict=True):
        compare.verify(so.transform, result, x, rotary=so.Rotary(table, each - 1))


@pytest.mark.parametrize("out_dtype", [E4M3, torch.int8])
@pytest.mark.parametrize("dim", [1, 24, 128, 259, 1024])
@pytest.mark.parametrize(("dtype", "shift"), [(torch.bfloat16, 0), (torch.float16, 1), (torch.float32, 0)])
def test_quantize_query(out_dtype, dim, dtype, shift):
    q = noise(13, 7, dim, dtype=dtype, shift=shift).transpose(0, 1)
    check(so.quantize_query, q, noise(7, 13, dtype=dtype, shift=shift), scale=0.3, dtype=out_dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("parts", "dim"), [(1, 512), (2, 64), (3, 512), (8, 512), (19, 24), (5, 13)])
def test_merge_partials_ignores_empty_parts_and_may_overwrite_one(dtype, parts, dim):
    outs = torch.randn(parts, 6, 9, dim, device="cuda").to(dtype).transpose(1, 2)
    lses = torch.randn(parts, 9, 6, device="cuda") * 20
    empty = torch.rand_like(lses) < 0.4
    empty[:, 0] = True
    marks = torch.tensor([-torch.inf, torch.inf, torch.nan], device="cuda")
    lses = torch.where(empty, marks[ints(0, 3, *lses.shape)], lses)
    outs[empty] = torch.nan
    sink = torch.tensor([-torch.inf, -3, 0, 5, 30, torch.inf], device="cuda")
    check(so.merge_partials, outs, lses)
    out, _ = check(so.merge_partials, outs, lses, sink=sink)
    compare.same_bits(so.merge_partials(outs, lses, sink=sink, out=outs[0], backend="cuda")[0], out)


@pytest.mark.parametrize("levels", [1, 7, 2**20])
@pytest.mark.parametrize("spacing", [1, 29, None])
@pytest.mark.parametrize(
    ("parts", "width", "k"),
    [(1, 1, 3), (3, 7, 5), (500, 3, 999), (8, 2048, 2048), (5, 4001, 9000), (21, 2052, 4096), (23, 2048, 99)],
)
def test_merge_topk_with_ties_far_positions_and_more_than_shared_memory_holds(levels, spacing, parts, width, k):
    count = parts * width
    order = torch.rand(4, count, device="cuda").argsort(1).view(4, parts, width).transpose(0, 1).int()
    positions = order * spacing if spacing else 2**31 - 1 - order * (2**31 // count - 1)
    scores = (ints(0, levels, parts, 4, width) - levels // 2) / 3.0
    chance = torch.rand_like(scores)
    positions[:, 1] = positions[:, 1].masked_fill(chance[:, 1] < 0.9, -1)
    marks = torch.tensor([-torch.inf, torch.inf, torch.nan, -0.0], device="cuda")
    scores[:, 2] = torch.where(chance[:, 2] < 0.1, marks[ints(0, 4, parts, width)], scores[:, 2])
    scores[:, 3] = torch.nan
    expected = check(so.merge_topk, positions, scores, k)
    # More rows than SMs get smaller blocks.
    repeated = so.merge_topk(positions.repeat(1, 50, 1), scores.repeat(1, 50, 1), k, backend="cuda")
    for got, want in zip(repeated, expected, strict=True):
        compare.same_bits(got, want.repeat(50, 1))


@pytest.mark.parametrize("k", [5, 9000])
def test_merge_topk_stays_in_its_rows_when_positions_repeat(k):
    guarded = torch.full((3, k + 2), 77, dtype=torch.int32, device="cuda")
    so.merge_topk(
        ints(0, 2, 6, 3, 2000), torch.ones(6, 3, 2000, device="cuda"), k, out=guarded[:, 1:-1], backend="cuda"
    )
    assert (guarded[:, [0, -1]] == 77).all()


def batches():
    table, bounds = ints(-1, 42, 40, 9), ints(0, 3, 41).cumsum(0).clamp(max=79).int()
    return [
        so.Batch(ints(-5, 70, 80), table),
        so.Batch(ints(-5, 70, 80), starts=ints(-20, 240, 80), max_length=50),
        so.Batch.causal(ints(-5, 70, 40), table, cu_seqlens_q=bounds),
        so.Batch.causal(ints(0, 2**31 - 1, 40), table, compress_ratio=4, max_length=2**28),
    ]


@pytest.mark.parametrize("width", [1, 129, 2048])
def test_to_slots_and_window_indices(width):
    cache = so.PagedCache.zeros("bf16", 40, 6, dim=8, device="cuda")
    for batch in batches():
        check(so.to_slots, ints(-3, 80, 80, width + 1)[:, 1:], batch, cache)
    lengths = torch.tensor([-(2**31), 0, 1, width, 5000, 2**31 - 1], dtype=torch.int32, device="cuda")
    check(so.window_indices, lengths, width, out=ints(0, 9, 6, width + 1)[:, 1:])


@pytest.mark.parametrize("place", [(0, 1, 1), (2, 3, 1), (5, 8, 64), (1, 2**20, 2**30), (2**19, 2**20, 2**30)])
@pytest.mark.parametrize("width", [0, 1, 2048, 7001])
def test_localize(place, width):
    check(localize, ints(-(2**29), 2**31 - 1, 5, width + 1)[:, 1:], *place)


@pytest.mark.parametrize("shard", [Shard(0, 1), Shard(2, 3), Shard(1, 4, 16)], ids=str)
def test_the_fused_local_batch_equals_pytorchs(shard):
    for batch in batches():
        fused, plain = (shard.local_batch(batch, 80, backend=name) for name in ("cuda", "torch"))
        compare.exact(fused.lengths, plain.lengths)
