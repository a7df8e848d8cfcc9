import json
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sieveops._cli import main
from sieveops.bench import compiling, contender, run
from sieveops.bench.case import Case
from sieveops.bench.contender import from_function, run_ours
from sieveops.bench.inputs import COLD_BYTES, Pools, _count_calls, make_inputs
from sieveops.bench.limit import limit_of
from sieveops.bench.suites import SUITES, select_cases
from sieveops.bench.trial import Trial
from sieveops.conformance import oracle

CPU = torch.device("cpu")
EVERY_OP = ["step-h16-b32-n3", "logits-b32", "topk-b32", "attention-h16-b8", "prefill-indexer_topk-t4096"]


def bench(*arguments):
    return main(["bench", "--device", "cpu", *map(str, arguments)])


def small(name):
    return select_cases(list(SUITES), [name])[0].shrunk()


def test_every_row_has_its_own_name():
    assert len(select_cases(list(SUITES))) == sum(map(len, SUITES.values()))


def test_a_graph_reads_more_than_the_l2_holds():
    assert _count_calls(Case("logits")) * 32768 * 132 >= COLD_BYTES
    assert _count_calls(Case("attention", batch=8, heads=16)) * 8 * 2048 * 656 >= COLD_BYTES


def test_pages_are_shuffled_and_picks_are_distinct_and_causal():
    (inputs,) = make_inputs(replace(small("attention-h16-b8"), rows_each=4), Pools(CPU))
    pages = inputs.batch.block_table.flatten()
    assert pages.sort().values.equal(torch.arange(32).int()) and not pages.equal(pages.sort().values)
    assert (inputs.positions < inputs.lengths[:, None]).all() and (inputs.positions.sort().values.diff() > 0).all()
    assert oracle.to_slots(inputs.positions, inputs.batch, inputs.cache).equal(inputs.slots)


def test_patterned_keys_give_patterned_logits():
    (x,) = make_inputs(small("step-h16-b32-sorted"), Pools(CPU))
    assert (oracle.indexer_logits(x.index_q, x.weights, x.index_cache, x.batch).values.diff() > 0).all()


@pytest.mark.parametrize("name", EVERY_OP)
def test_a_wrong_or_raising_contender_is_reported_and_the_rest_go_on(name):
    def swap_rows(inputs):
        result = run_ours(inputs)
        return (result[0], result[1].flip(0)) if isinstance(result, tuple) else result.flip(0)

    trial = Trial(small(name), Pools(CPU))
    for label, function in {"wrong": swap_rows, "raises": lambda inputs: 1 / 0, "right": run_ours}.items():
        trial.add(label, from_function(function))
    wrong, raises, right = trial.run().timings.values()
    assert wrong.error.startswith("Mismatch") and raises.error.startswith("ZeroDivisionError")
    assert right.error is None and right.microseconds > 0 and raises.microseconds is None


def test_shared_picks_ascend_and_overlap_as_a_trained_models_do():
    case = Case("attention", rows_each=128, heads=1, format="bf16", picks="shared")
    torch.manual_seed(0)
    (inputs,) = make_inputs(case, Pools(CPU))
    assert (inputs.positions.diff() > 0).all() and (inputs.positions < inputs.lengths[:, None]).all()
    unions = [len(group.unique()) / case.k for group in inputs.positions.split(16)]
    assert statistics.median(unions) == pytest.approx(2.5, rel=0.05)


@pytest.mark.parametrize(
    ("name", "microseconds"),
    [
        ("topk-b1", 1.2),  # an empty kernel
        ("logits-b32", (32 * 32768 * (132 + 4) + 32 * 64 * 132) / 3.17e6),
        ("prefill-indexer_topk-t4096", 4096 * (32768 - 4095 / 2) * 2 * 64 * 128 / 1520e6),
        ("prefill-attention-h64-t4096-bf16", 4096 * 2048 * 64 * 2 * (576 + 512) / 799e6),
        ("train-backward-h64", 4096 * 2048 * 64 * 2 * (3 * 576 + 2 * 512) / 799e6),
        ("train-indexer_scores", 4096 * 2048 * 64 * 2 * 128 / 799e6),
    ],
)
def test_the_limit_is_the_roofline(name, microseconds):
    assert limit_of(select_cases(list(SUITES), [name])[0]) == pytest.approx(microseconds, abs=0.05)


def test_the_first_releases_rows_remain():
    released = (Path(__file__).parents[1] / "release/v1/bench-rows.txt").read_text().splitlines()
    assert set(released) <= {f"{suite} {case.name}" for suite, cases in SUITES.items() for case in cases}


@pytest.mark.parametrize(
    "suite", ["decode", "prefill", "serving", "models", "scaling", pytest.param("between", marks=pytest.mark.slow)]
)
def test_a_suite_runs_on_a_cpu(suite, tmp_path):
    assert bench("--suite", suite, "--json", tmp_path / "run.json") == 0
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert len(rows) == len(select_cases([suite], shrink=True))
    assert all(row["microseconds"] > 0 and row["ran_on"] == "torch" for row in rows)
    assert all((row["target"], row["gate"], row["verdict"]) == (None, False, "") for row in rows)
    assert all(bool(row["speedup"]) == (suite in ("serving", "models")) for row in rows)


def test_compiling_ahead_calls_every_side_of_a_row_once(monkeypatch):
    calls = []
    monkeypatch.setattr(contender, "run_ours", lambda inputs, backend: calls.append((inputs.case.page_size, backend)))
    compiling._call_once(small("serving-pages-of-1"), ["auto", "torch"], CPU)
    assert calls == [(1, None), (1, "torch"), (64, None), (64, "torch")]


@pytest.mark.slow
def test_jobs(capsys):
    assert bench("--rows", "topk-b2-c1k", "logits-b2-c1k", "--jobs", 2) == 0
    assert "Compiling took" in capsys.readouterr().out


def test_failing_rows_fail_the_run_but_do_not_stop_it(monkeypatch, capsys):
    def make_trial(case, pools):
        if case.op == "logits":
            raise torch.OutOfMemoryError("no room")
        return Trial(case, pools)

    monkeypatch.setattr(run, "Trial", make_trial)
    assert bench("--rows", "logits-b2-c1k", "topk-b2-c1k", "--backend", "torch", "flash_mla") == 1
    printed = capsys.readouterr().out
    assert "OutOfMemoryError: no room" in printed and "UnsupportedError" in printed and "4 rows, 3 failed" in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--rows", "nothing"], "matches 'nothing'"),
        (["--seed", "3"], "--suite sweep"),
        (["--backend", "nothing"], "unknown backend"),
        (["--json", "missing/run.json"], "cannot write"),
        (["--plot", "run.doc"], "--plot"),
        (["--load", "missing.json"], "cannot read"),
        (["--load", __file__], "is not a file that"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(arguments, words, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert bench(*arguments) == 2
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_OP[:4])
def test_ours_is_right_in_a_graph(name):
    timing = Trial.named(replace(small(name), context=8192, k=2048), peer=False).run().timings["ours"]
    assert timing.error is None and timing.microseconds > 0
