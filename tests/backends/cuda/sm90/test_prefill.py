"""Which rows take the prefill routes. Conformance holds their results; any route would pass there."""

import pytest
import torch

import sieveops as so
from sieveops._conformance.cases import attention_prefill as scenes
from sieveops._conformance.trial import Trial, same_results
from sieveops.backends.cuda.sm90.attention import prefill

pytestmark = pytest.mark.sm90


@pytest.fixture
def trial():
    return Trial("cuda_sm90", torch.device("cuda", 0), "prefill")


@pytest.fixture
def direct_rows(monkeypatch, trial):
    """Runs a call, and gives the rows that were left to the usual kernel."""
    prepare, lists = prefill.prepare, []

    def recording(call, shape, plan):
        route = prepare(call, shape, plan)
        return route and (lambda *arguments: lists.append(route(*arguments)[(shape.rows + 4) // 4 * 4 :]))

    def run(call):
        trial.launch(call)
        (direct,) = lists
        return sorted(direct[1 : 1 + direct[0]].tolist())

    monkeypatch.setattr(prefill, "prepare", recording)
    so.reload_env()
    yield run
    so.reload_env()


@pytest.mark.parametrize(("format", "heads"), [("bf16", 8), ("fp16", 16), ("fp8_ds_mla", 16), ("fp8_ds_v4", 128)])
@pytest.mark.parametrize("slots", [False, True])
def test_rows_with_picks_in_common_take_the_fast_route(trial, direct_rows, format, heads, slots):
    assert len(direct_rows(scenes.neighbours(trial, format=format, heads=heads, slots=slots))) < 200


@pytest.mark.parametrize(("format", "heads", "rows"), scenes.SANITIZED)
def test_the_sanitizers_cases_reach_the_fast_route(trial, direct_rows, format, heads, rows):
    assert len(direct_rows(scenes.few_picks(trial, rows, format=format, heads=heads))) < 200


@pytest.mark.parametrize(("format", "heads"), [("bf16", 8), ("fp8_ds_mla", 16)])
def test_short_prompts_share_their_gathers(trial, direct_rows, format, heads):
    assert len(direct_rows(scenes.neighbours(trial, format=format, heads=heads, **scenes.SHORT_PROMPTS))) < 200


def test_independent_picks_go_the_direct_way(trial, direct_rows):
    rows = direct_rows(scenes.neighbours(trial, format="bf16", overlap=0))
    assert rows == list(range(len(rows))) and len(rows) > 1800


@pytest.mark.parametrize(
    ("change", "group"), [(scenes.repeats, range(88, 96)), (scenes.neighbours_nan, range(696, 704))]
)
def test_only_the_groups_at_fault_are_left_or_done_again(trial, direct_rows, change, group):
    rows = direct_rows(change(trial, scenes.neighbours(trial, format="bf16", heads=8)))
    assert set(group) <= set(rows) and len(rows) == len(set(rows)) < 400


def test_a_page_outside_the_cache_is_never_read_widened(trial, direct_rows):
    assert len(direct_rows(scenes.hole(trial, scenes.neighbours(trial, heads=64)))) > 1800


@pytest.mark.parametrize("heads", [8, 64])
def test_a_graph_decides_anew_at_each_replay(trial, heads):
    call, graph = scenes.neighbours(trial, heads=heads), torch.cuda.CUDAGraph()
    trial.launch(call)
    with torch.cuda.graph(graph):
        replayed = trial.launch(call)
    for change in (scenes.unsorted, scenes.repeats, scenes.hole):
        call["indices"].copy_(change(trial, call)["indices"])
        graph.replay()
        same_results(replayed, trial.check(call), "of a replay")
