import json
from dataclasses import replace

import pytest
import torch

from sieveops._cli import main
from sieveops.bench import run
from sieveops.bench.case import Case
from sieveops.bench.contender import from_function, run_ours
from sieveops.bench.inputs import COLD_BYTES, Pools, _count_calls, make_inputs
from sieveops.bench.report import Report
from sieveops.bench.run import Record
from sieveops.bench.suites import SUITES, select_cases
from sieveops.bench.trial import PEER, Trial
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


@pytest.mark.parametrize(("time", "error", "verdict"), [(103, None, "met"), (104, None, "missed"), (1, "x", "FAILED")])
def test_verdicts(time, error, verdict):
    assert Record("row", "auto", microseconds=time, error=error, peer_microseconds=150, target=1.5).verdict == verdict


@pytest.mark.parametrize("suite", ["decode", "prefill", "scaling", pytest.param("between", marks=pytest.mark.slow)])
def test_a_suite_runs_on_a_cpu(suite, tmp_path):
    assert bench("--suite", suite, "--json", tmp_path / "run.json") == 0
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert len(rows) == len(select_cases([suite], shrink=True))
    assert all(row["microseconds"] > 0 and row["ran_on"] == "torch" and row["target"] is None for row in rows)


def test_failing_rows_fail_the_run_but_do_not_stop_it(monkeypatch, capsys):
    def make_trial(case, pools):
        if case.op == "logits":
            raise torch.OutOfMemoryError("no room")
        return Trial(case, pools)

    monkeypatch.setattr(run, "Trial", make_trial)
    assert bench("--rows", "logits-b2-c1k", "topk-b2-c1k", "--backend", "torch", "flash_mla") == 1
    printed = capsys.readouterr().out
    assert "OutOfMemoryError: no room" in printed and "UnsupportedError" in printed and "4 rows, 3 failed" in printed


def test_an_earlier_run_becomes_markdown_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    step = Record("step-h16-b1", "auto", "cuda_sm90", 20, peer="A+B", peer_microseconds=36, target=1.75, gate=True)
    records = [step, Record("logits-b1", "auto", error="it broke")]
    Report({"device": "H100", "sieveops": "1", "torch": "2", "peers": {}}, records).write(tmp_path / "run.json")
    assert bench("--load", tmp_path / "run.json", "--rows", "step-*", "--markdown", "--plot", tmp_path / "a.svg") == 0
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| **step-h16-b1** | cuda_sm90 | 20.0 | 36.0 | 1.80 | 1.75 | met |"
    ]
    drawing = (tmp_path / "a.svg").read_text()
    assert "1.80x" in drawing and "step, 16 heads, batch 1" in drawing


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--rows", "nothing"], "matches 'nothing'"),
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
def test_ours_and_any_peer_are_right_in_a_graph(name):
    timings = Trial.named(replace(small(name), context=8192, k=2048)).run().timings
    assert set(timings) <= {"ours", PEER}
    assert all(timing.error is None and timing.microseconds > 0 for timing in timings.values()), timings
