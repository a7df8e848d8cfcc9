"""Selecting while scoring, in the simulator: which calls take it, and which paths conformance's cases take."""

import math
from typing import NamedTuple

import pytest
import torch

import sieveops as so
from sieveops._conformance.cases import shortlists as cases
from sieveops._conformance.trial import Trial
from sieveops._ops.indexer_topk import INDEXER_TOPK
from sieveops.backends.cuda.sm90 import indexer_topk, shortlist
from sieveops.backends.cuda.sm90.shortlist import sizes
from sieveops.dispatch import IndexerTopkCall
from tests.backends.cuda.simulator import simulated_h100

BACKEND = "cuda_sm90"
CASES = {case.name.removeprefix("indexer_topk/shortlist/"): case for case in cases.cases}
LAUNCHES = ["scan_keys", "set_gates", "scan_keys", "finish_rows", "rescore_rows"]
slow = pytest.mark.slow


class LastRun(NamedTuple):
    counts: list[int]
    strides: list[int]
    rescored: list[int]
    sized: sizes.Sizes


@pytest.fixture
def run_case(monkeypatch):
    """Runs a conformance case, and gives the launches and what the last run of rows left in its scratch."""

    def run(name, sms=3):
        allocate, held = shortlist.allocate, []
        monkeypatch.setattr(
            shortlist, "allocate", lambda sized: (held.append((allocate(sized), sized)), held[-1][0])[1]
        )
        with simulated_h100(sms=sms) as gpu:
            CASES[name].body(Trial(BACKEND, torch.device("cpu"), name))
        scratch, sized = held[-1]
        at = shortlist.state_addresses(scratch, sized)
        counts, strides, failed = (
            scratch[(at[array] - scratch.data_ptr()) // 4 :].tolist() for array in ("counts", "strides", "failed")
        )
        state = LastRun(counts[: sized.run_rows], strides[: sized.run_rows], sorted(failed[1 : 1 + failed[0]]), sized)
        return [spec.name for spec in gpu.launches], state

    return run


@pytest.mark.parametrize(
    "name",
    [
        "passes",
        "equal",
        *(
            pytest.param(name, marks=slow)
            for name in (
                "clustered",
                "few_levels",
                "rectified",
                "non_finite",
                "rising",
                "periodic",
                "late_burst",
                "keep",
            )
        ),
    ],
)
def test_neither_order_nor_ties_mislead_the_gate(run_case, name):
    launches, run = run_case(name)
    assert launches[:5] == LAUNCHES
    assert run.rescored == []
    assert 0 < min(run.counts) <= max(run.counts) <= run.sized.width // 2


def test_a_misleading_sample_leaves_lists_short_and_overflowing(run_case):
    _, run = run_case("misleading")
    assert max(run.counts[::2]) < CASES["misleading"].body.keywords["k"]
    assert min(run.counts[1::2]) > run.sized.width // 2
    assert run.rescored == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["few_seen", pytest.param("few_numbers", marks=slow)])
def test_rows_with_under_k_numbers_are_scored_again(run_case, name):
    assert run_case(name)[1].rescored == [0, 1, 2, 3]


def test_the_large_misleading_cases_know_the_stride():
    params = CASES["heads64/misleading/300x70k"].body.keywords
    rows, limit, workspace = params["rows"], params["capacity"], params["workspace"]
    sized = sizes.plan(rows, limit, params["k"], workspace)
    assert (sized.run_rows, sized.stride) == (rows, params["stride"])
    assert math.ceil(rows / (workspace // (4 * limit))) >= indexer_topk._RUNS_FOR_A_SHORTLISTED_ONE


@slow
def test_rows_on_both_sides_of_the_width_share_a_group(run_case):
    _, run = run_case("batch/across_the_width")
    assert run.counts[0] == 0 < run.counts[-1]


@slow
def test_a_sample_longer_than_its_slot_is_thinned(run_case):
    _, run = run_case("thinned_sample")
    assert min(run.strides) > run.sized.stride


@slow
@pytest.mark.parametrize(
    "name",
    [name for name, case in CASES.items() if not case.gpus and not any(part in name for part in ("int8", "thinned"))],
)
def test_every_case_takes_the_path_that_it_names(run_case, name):
    launches, run = run_case(name, sms=5)
    assert "finish_rows" in launches
    if any(part in name for part in ("misleading", "few_seen")):
        assert run.rescored


@slow
@pytest.mark.parametrize("builder", [cases.picks, cases.misleading])
def test_each_row_may_keep_from_its_own_position(builder):
    """As under context parallelism. Even rows keep their last three positions, and odd ones none."""
    call = builder(Trial(BACKEND, torch.device("cpu"), "0"), rows=20, runs=2, keep=(0, 3))
    is_even = torch.arange(20) % 2 == 0
    keep_from = call["batch"].row_lengths(20) + torch.where(is_even, -3, 5).int()
    own = IndexerTopkCall(**call.but(keep_last=0, keep_from=keep_from).arguments)
    with simulated_h100(sms=3) as gpu:
        INDEXER_TOPK(own, BACKEND)
        assert [spec.name for spec in gpu.launches] == 2 * LAUNCHES
        kept, plain = (so.indexer_topk(**call.but(keep_last=last).arguments, backend=BACKEND)[0] for last in (3, 0))
    assert torch.equal(own.out, torch.where(is_even[:, None], kept, plain))


def poisson_below(count, mean):
    return sum(math.exp(i * math.log(mean) - mean - math.lgamma(i + 1)) for i in range(count))


@pytest.mark.parametrize("k", [1, 64, 512, 1024, 2048, sizes.MOST_K])
@pytest.mark.parametrize("workspace", [0, 1 << 28])
def test_a_row_fails_its_gate_a_few_times_in_a_million_at_most(k, workspace):
    _, width, stride = sizes.plan(4096, 1 << 20, k, workspace)
    rank = int((math.sqrt(k / stride) + sizes.GATE_MARGIN) ** 2 + 1)
    assert 1 - poisson_below(rank, k / stride) + poisson_below(rank, width / 2 / stride) < 5e-6


@pytest.mark.parametrize("rows", [1, 512, 4096, 5000, 8192, 70000])
@pytest.mark.parametrize("workspace", [1 << 20, 1 << 28])
def test_scratch_fits_the_workspace_and_ignores_a_loose_bound(rows, workspace):
    sized = sizes.plan(rows, 1 << 15, 2048, workspace)
    assert 4 * sized.run_rows * (sized.width + sizes.STATE_WORDS) <= workspace
    assert sizes.plan(rows, 2**31 - 1, 2048, workspace) == sized


@pytest.mark.parametrize(
    ("requests", "rows_each", "limit", "is_shortlisted"),
    [
        (1, 4096, 1 << 15, False),
        (1, 4096, 1 << 16, True),
        (1, 512, 1 << 16, False),
        (1, 8192, 1 << 13, False),
        (1, 8192, 1 << 20, True),
        (128, 4, 1 << 20, True),
        (128, 4, 1 << 17, False),
        (32, 1, 1 << 20, False),
    ],
)
def test_which_calls_select_while_scoring(requests, rows_each, limit, is_shortlisted):
    rows, cache = requests * rows_each, so.PagedCache.zeros("fp8_index", 1, 64)
    batch = so.Batch.causal(torch.zeros(requests).int(), torch.zeros(requests, limit // 64).int())
    call = IndexerTopkCall(q=torch.empty(rows, 1, 128), weights=torch.empty(rows, 1), cache=cache, batch=batch, k=2048)
    assert indexer_topk._gains_from_shortlists(call, call.max_workspace_bytes // (4 * limit)) == is_shortlisted
