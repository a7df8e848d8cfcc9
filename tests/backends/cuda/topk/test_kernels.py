"""The CUDA top-k's own paths: team sizes, rounds, ragged ends, ties, wrong guesses and overflow."""

from pathlib import Path

import pytest
import torch

import sieveops as so
from sieveops._data.short_rows import first_seen_positions
from sieveops.backends.cuda.batch_view import batch_view
from sieveops.backends.cuda.topk import rows as launches
from sieveops.backends.cuda.topk import select_seen

# Only a thread can end a test that waits for a deadlocked kernel.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120, method="thread")]

INF = torch.inf
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Rows and width: clusters of every size, with one round and with several.
SHAPES = [(3, 700), (2, 5000), (2, 12001), (1, 32768), (3, 131072), (12, 50000), (30, 40004), (60, 70000), (150, 36000)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ints(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32, device="cuda")


def best(scores, positions, k):
    """By sorting. `positions` ascend along each row, and a score of -inf stands for none."""
    scores = torch.nn.functional.pad(scores.float(), (0, k), value=-INF)
    scores = scores.masked_fill(scores.isnan(), -INF)
    positions = torch.nn.functional.pad(positions.expand(scores.shape[0], -1), (0, k))
    columns = (scores + 0.0).sort(descending=True, stable=True).indices[:, :k]
    columns = columns.masked_fill(scores.gather(1, columns) == -INF, scores.shape[1] - 1).sort().values
    chosen = scores.gather(1, columns)
    return positions.gather(1, columns).masked_fill(chosen == -INF, -1).int(), chosen


def assert_same(got, want):
    assert torch.equal(got[0], want[0]), f"rows {(got[0] != want[0]).any(1).nonzero().flatten()[:8].tolist()} differ"
    assert torch.equal(got[1].view(torch.int32), want[1].view(torch.int32))


def check(scores, k, lengths=None, starts=None):
    positions = torch.arange(scores.shape[1], device="cuda") - (0 if starts is None else starts[:, None].long())
    is_offered = (positions >= 0) & (positions < (2**31 if lengths is None else lengths[:, None]))
    got = so.topk(scores, k, lengths=lengths, column_starts=starts, return_scores=True, backend="cuda")
    assert_same(got, best(scores.masked_fill(~is_offered, -INF), positions, k))
    assert torch.equal(so.topk(scores, k, lengths=lengths, column_starts=starts, backend="cuda"), got[0])


def make_scores(pattern, rows, width):
    normal, uniform = torch.randn(rows, width, device="cuda"), torch.rand(rows, width, device="cuda")
    ramp = torch.arange(width, device="cuda") + uniform / 2
    return {
        "normal": lambda: normal,
        "around zero": lambda: normal - 1.5,
        "clustered": lambda: 1 + (uniform * width).floor() * 2.0**-23,
        "rising": lambda: ramp,
        "falling": lambda: -ramp,
        "equal": lambda: torch.where(normal < 0, -0.0, 0.0),
        "mostly tied": lambda: torch.where(uniform < 0.01, 2 + uniform, 1.0),
        "few values": lambda: (normal * 4).round(),
        "every magnitude": lambda: ints(-(2**31), 2**31 - 1, rows, width).view(torch.float32),
        "subnormal": lambda: ints(0, 3000, rows, width).view(torch.float32),
        "infinite": lambda: torch.where(normal > 1.4, INF, torch.where(normal < 0, -INF, normal)),
        "mostly NaN": lambda: torch.where(uniform < 0.02, normal, torch.nan),
        # Long runs of like scores make the sample's guess too high in some rows and too low in others.
        "runs": lambda: normal[:, : width // 24 + 1].repeat_interleave(24, 1)[:, :width] + uniform * 1e-3,
    }[pattern]()


PATTERNS = [
    *("normal", "around zero", "clustered", "rising", "falling", "equal", "mostly tied", "few values"),
    *("every magnitude", "subnormal", "infinite", "mostly NaN", "runs"),
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_pattern_is_exact_in_every_team(pattern):
    for rows, width in SHAPES:
        check(make_scores(pattern, rows, width), 2048)


@pytest.mark.parametrize("k", [1, 7, 512, 2051, 4096, 8000, 20000])
def test_any_k(k):
    for pattern in ("normal", "few values", "mostly tied"):
        for rows, width in [(2, 20), (2, 5000), (2, 70000), (70, 30000)]:
            check(make_scores(pattern, rows, width), k)


@pytest.mark.parametrize("dtype", DTYPES)
def test_windows_at_any_alignment_hide_what_lies_outside(dtype):
    for rows, width in SHAPES:
        pool = torch.full((rows, width + 11), INF, dtype=dtype, device="cuda")
        scores = pool[:, 3 : 3 + width].copy_(make_scores("normal", rows, width))
        check(scores, 2048)
        check(scores, 300, ints(-5, width + 50, rows), ints(-20, width // 2, rows))
        check(scores.contiguous(), 2048, ints(width // 2, width, rows), ints(0, 20, rows))


def test_extreme_lengths_and_starts():
    values = torch.tensor([-(2**31), -70000, -1, 0, 1, 9000, 39999, 40000, 2**31 - 1], dtype=torch.int32, device="cuda")
    lengths, starts = torch.cartesian_prod(values, values).T.contiguous()
    scores = make_scores("normal", len(lengths), 40000)
    check(scores, 2048, lengths, starts)
    for rows in torch.arange(len(lengths), device="cuda").split(6):
        check(scores[rows], 2048, lengths[rows], starts[rows])


@pytest.mark.parametrize("rows", [6, 30, 60, 300])
@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_about_every_change_of_plan(dtype, rows):
    """Around k, each size of team and of a thread's run, and the longest part that a block copies."""
    edges = torch.tensor([32, 512, 2048, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 65536, 131072], device="cuda")
    lengths = (edges[:, None] + torch.tensor([-3, 0, 1, 5, 70], device="cuda")).flatten().int().repeat(5)
    scores = make_scores("normal", rows, 131200).to(dtype)
    for some in lengths[: max(rows, 60)].split(rows):
        check(scores, 2048, some)
        check(scores, 30, some, ints(0, 9, rows))


@pytest.mark.parametrize("scale", [1e-42, 1e-36, 1e-30, 1e29, 1e31, 7e37])
def test_scores_at_the_ends_of_the_range(scale):
    for rows, width in [(2, 5000), (2, 32768), (140, 20000)]:
        check(make_scores("normal", rows, width) * scale, 2048)
        check((make_scores("normal", rows, width) * 0.1 - 2) * scale, 2048)


@pytest.mark.parametrize("levels", [16, 64, 256])
def test_ties_that_span_threads_and_blocks_go_to_the_lowest_positions(levels):
    """From too many equal scores to rank, through a hundred, down to a few."""
    for rows, width in SHAPES:
        check((make_scores("normal", rows, width) * levels).round() / levels, 2048)


@pytest.mark.parametrize("rows", [4, 30, 100])
def test_lengths_that_the_previous_kernel_is_still_writing(rows):
    """A launch begins while the one before runs, and plans on the lengths that it finds then."""
    width = 100_000
    chooser, scores = make_scores("normal", rows, width), make_scores("normal", rows, width)
    lengths, got = ints(0, width, rows, 1), ints(0, 1, rows, 2048)

    def chain():
        so.topk(chooser, 1, out=lengths, backend="cuda")
        so.topk(scores, 2048, lengths=lengths[:, 0], out=got, backend="cuda")

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    positions = torch.arange(width, device="cuda")
    for longest in (width, 3000, width, 20000, width):
        chooser.normal_()[:, longest:] = -INF
        graph.replay()
        assert torch.equal(
            got, best(scores.masked_fill(positions >= chooser.argmax(1, True), -INF), positions, 2048)[0]
        )


@pytest.fixture(params=["cluster::rank() % 2", "cluster::rank() == 0", "true"], ids=["odd", "first", "all"])
def wrong_guesses(request, tmp_path, monkeypatch):
    """Swaps in a kernel in which some blocks of each cluster read a stale length, as only a race would make them."""
    folder, guess = Path(launches.__file__).parent, "storage.guess = settled_extent(params, {});"
    usual_path = (folder / "usual_path.cuh").read_text()
    text = (folder / "topk.cu").read_text().replace('#include "topk/usual_path.cuh"', usual_path)
    assert guess in text
    source, spec = tmp_path / "topk.cu", launches.spec
    source.write_text(text.replace(guess, f"{{ {guess} if ({request.param}) storage.guess.length /= 3; }}"))
    monkeypatch.setattr(launches, "spec", lambda *args: spec(*args)._replace(source=str(source)))
    monkeypatch.setattr(launches, "_plan", launches._plan.__wrapped__)
    so.reload_env()  # drops prepared launches
    yield
    so.reload_env()


@pytest.mark.usefixtures("wrong_guesses")
def test_blocks_of_a_cluster_that_guess_different_lengths():
    for rows, width in SHAPES:
        check(make_scores("normal", rows, width), 2048, ints(width // 8, width, rows))


@pytest.mark.parametrize("rows", [1, 20, 140])
def test_rows_of_over_a_million(rows):
    check(make_scores("normal", rows, 1_100_000 if rows > 1 else 9_000_001), 2048)


@pytest.mark.parametrize("rows", [2, 140])
@pytest.mark.parametrize("offset", [-100.0, 100.0])
def test_a_sample_unlike_its_row_costs_only_time(rows, offset):
    """Shifts exactly the scores that sample.cuh reads, so that both guesses fail or the list overflows."""
    width, count = 32768, 256
    vector = torch.arange(count, device="cuda")
    hashed = vector * 0x9E3779B1 % 2**32
    hashed = (hashed ^ hashed >> 15) * 0x85EBCA6B % 2**32
    sampled = ((vector + hashed / 2**32) * (width // 4 // count)).long()
    scores = make_scores("normal", rows, width)
    scores.view(rows, -1, 4)[:, sampled] += offset
    check(scores, 2048)


@pytest.mark.parametrize("requests", [5, 140])
@pytest.mark.parametrize("paged", [True, False])
def test_a_short_row_of_a_batch_gets_all_that_it_sees(requests, paged):
    k, page, pages = 512, 48, 250
    cache = so.PagedCache.zeros("fp8_index", 300, page, device="cuda")
    lengths = ints(-3, page * pages, requests)
    lengths[:4] = torch.tensor([0, k, k + 1, page * pages])
    if paged:
        table = ints(0, 300, requests, pages)
        table[3::4] = ints(-4000, 4000, requests, pages)[3::4]
        table[1, 2] = table[2, 0] = 300
        batch = so.Batch(lengths, table)
    else:
        batch = so.Batch(lengths, starts=ints(-page * pages, cache.num_slots, requests), max_length=page * pages)
    positions = torch.arange(page * pages, dtype=torch.int32, device="cuda")
    is_seen = so.to_slots(positions.expand(requests, -1), batch, cache, backend="torch") >= 0
    logits = make_scores("infinite", requests, page * pages).masked_fill(~is_seen, -INF)
    seen, is_short = first_seen_positions(batch, cache, batch.row_lengths(requests), k)
    want = torch.where(is_short[:, None], seen, best(logits, positions, k)[0])
    want_scores = logits.gather(1, want.clamp(min=0).long()).masked_fill(want < 0, -INF)

    logits.masked_fill_(positions >= lengths[:, None], INF)
    out, out_scores = torch.empty_like(want), torch.empty_like(want_scores)
    for rows in (slice(0, 2), slice(2, None)):
        select_seen(logits[rows], batch_view(batch, cache, requests), k, out[rows], out_scores[rows], rows.start)
    assert_same((out, out_scores), (want, want_scores))


@pytest.mark.parametrize("pattern", ["normal", "equal", "few values", "every magnitude", "mostly NaN"])
@pytest.mark.parametrize("spread", [1, 40, 50000])
def test_merge_orders_and_breaks_ties_by_position(pattern, spread):
    for parts, width, k in [(1, 5, 8), (3, 333, 100), (8, 2048, 2048), (16, 2048, 5000)]:
        rows, count = 3, parts * width
        ascending = torch.arange(count, dtype=torch.int32, device="cuda") * spread
        scores, is_missing = make_scores(pattern, rows, count), ints(0, 10, rows, count) == 0
        want = best(scores.masked_fill(is_missing, -INF), ascending, k)
        order = torch.randperm(count, device="cuda")
        pair = (ascending.masked_fill(is_missing, -1), scores)
        positions, scores = (each[:, order].view(rows, parts, width).transpose(0, 1) for each in pair)
        assert_same(so.merge_topk(positions, scores, k, backend="cuda"), want)
