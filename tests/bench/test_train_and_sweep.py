import json
from dataclasses import replace

import pytest
import torch

from sieveops._cli import main
from sieveops.bench import training
from sieveops.bench.contender import from_function, run_ours
from sieveops.bench.inputs import Pools, _count_calls, make_inputs
from sieveops.bench.suites import select_cases
from sieveops.bench.sweep import ROWS, sweep
from sieveops.bench.trial import Trial

CPU = torch.device("cpu")


def tiny(name):
    return replace(select_cases(["train"], [name])[0].shrunk(), heads=2, index_heads=2, context=200, k=32)


def rows_of(tmp_path, *arguments):
    assert main(["bench", "--device", "cpu", "--json", str(tmp_path / "run.json"), *arguments]) == 0
    return json.loads((tmp_path / "run.json").read_text())["rows"]


@pytest.mark.parametrize(
    ("name", "spoiled"),
    [
        ("train-attention_target-h64", None),
        ("train-indexer_scores", None),
        *(("train-backward-h64-contended", index) for index in range(3)),
        *(("train-indexer_scores_backward-half_empty", index) for index in range(3)),
    ],
)
def test_each_result_of_a_train_row_is_checked(name, spoiled, monkeypatch):
    monkeypatch.setattr(training, "_ROWS_A_CHECK", 10)

    def wrong(inputs):
        result = run_ours(inputs)
        (result if spoiled is None else result[spoiled]).mul_(1.1)
        return result

    trial = Trial(tiny(name), Pools(CPU))
    trial.add("wrong", from_function(wrong))
    trial.add("right", from_function(run_ours))
    timings = trial.run().timings
    assert timings["wrong"].error.startswith("Mismatch") and timings["right"].error is None


def test_the_unusual_train_rows_are_what_they_say():
    def arguments(name):
        (inputs,) = make_inputs(tiny(f"train-backward-h64-{name}"), Pools(CPU))
        return run_ours(inputs, call=lambda op, **given: given)

    assert arguments("deterministic")["deterministic"] and not arguments("shared")["deterministic"]
    assert ((arguments("contended")["indices"] == 0).sum(1) == 1).all()
    assert ((arguments("half_empty")["indices"] < 0).sum(1) == 16).all()


@pytest.mark.parametrize("pattern", ["train-*scores*[sd]", pytest.param("*", marks=pytest.mark.slow)])
def test_the_train_suite_runs_on_a_cpu(pattern, tmp_path):
    rows, cases = rows_of(tmp_path, "--suite", "train", "--rows", pattern), select_cases(["train"], [pattern])
    assert [(row["name"], bool(row["speedup"])) for row in rows] == [(case.name, bool(case.baseline)) for case in cases]
    assert all(row["microseconds"] > 0 and row["ran_on"] == "torch" for row in rows)


def test_a_sweep_follows_its_seed_and_covers_every_kind_of_twist():
    names = [case.name for case in sweep(0)]
    assert sweep(0) == sweep(0) and len(set(names)) == ROWS
    assert [case.context for case in sweep(0)] != [case.context for case in sweep(1)]
    kinds = ("prefill", "table", "ragged", "among", "leading", "scattered", "pages", "as_", "int64_", "float16_")
    assert [kind for kind in kinds if not any(kind in name for name in names)] == []


@pytest.mark.parametrize("seed", range(10))
def test_a_drawn_call_is_valid_fits_a_gpu_and_does_its_baselines_work(seed):
    for case in sweep(seed):
        best = case.baseline
        assert replace(case, label=best.label, baseline=None) != best
        assert (case.op, case.rows, case.heads, case.k) == (best.op, best.rows, best.heads, best.k)
        assert sum(case.seq_lens) == pytest.approx(sum(best.seq_lens), abs=case.batch)
        for form in (case, best):
            assert form.rows_each <= min(form.seq_lens) and max(form.seq_lens) <= form.max_length
            table = 8 * form.batch * form.max_length // form.page_size
            assert _count_calls(form) * max(4 * form.rows * form.context, table) <= 2 << 30


def test_scattered_picks_are_the_leading_ones_in_other_columns():
    case = next(case for case in sweep(0) if case.picks == "scattered").shrunk()
    scattered, counted = (make_inputs(form, Pools(CPU))[0].positions for form in (case, case.baseline))
    assert not scattered.equal(counted) and scattered.sort().values.equal(counted.sort().values)


@pytest.mark.parametrize(("pattern", "count"), [("sweep3.[0-6]-*", 7), pytest.param("*", ROWS, marks=pytest.mark.slow)])
def test_a_sweep_runs_on_a_cpu_and_lists_its_lowest_speedups(pattern, count, tmp_path, capsys):
    rows = rows_of(tmp_path, "--suite", "sweep", "--seed", "3", "--rows", pattern)
    assert len(rows) == count
    listed = capsys.readouterr().out.partition("The lowest speedups:")[2].split()
    assert listed[0] == min(rows, key=lambda row: row["speedup"])["name"]
