"""Every published figure comes from the stored H100 results."""

import json
import re
import shutil
from pathlib import Path

import pytest

from ci.publish import __main__ as command
from ci.publish import pages
from ci.publish.results import FOLDER, Results
from sieveops.bench.suites import SUITES

ROOT = Path(__file__).parents[2]
HEADLINE = "step-h16-b1-c40k"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(command, "resolve_commit", lambda name: name)
    return tmp_path


def saved(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")
    return str(path)


def stored_benchmark():
    return json.loads((ROOT / FOLDER / "h100-bench.json").read_bytes())


def test_the_docs_and_the_plot_are_up_to_date():
    assert pages.out_of_date(ROOT, Results.read(ROOT)) == [], "run `make publish`"


def test_every_suite_is_published():
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in pages.PAGES)
    assert set(SUITES) <= {name for _, name, _ in pages.BLOCK.findall(text)}


def test_train_rows_fill_their_table_beside_cudnns_scaled_times(checkout):
    def publish(times):
        run = stored_benchmark()
        rows = [row for row in run["rows"] if not row["name"].startswith("train-")]
        rows += [{"name": name, "backend": "auto", "microseconds": time} for name, time in times.items()]
        command.main(["--bench", saved(checkout / "run.json", run | {"rows": rows})], checkout)
        return (checkout / "docs/training.md").read_text(encoding="utf-8")

    assert "Not measured yet." in publish({})
    page = publish({"train-forward-h64": 840, "train-backward-h64": 2410, "train-backward-h16-shared": 1000})
    assert "| train-backward-h64 | 2410 | 4820 | 2.00 | cuDNN, scaled |" in page and "by 0.50" in page
    assert "run at 2.00 of cuDNN's speed" in (checkout / "README.md").read_text(encoding="utf-8")
    assert "| train-backward-h16-shared | 1000 |  |  |  |" in page
    assert set(Results.read(ROOT).cudnn["microseconds"]) < {case.name for case in SUITES["train"]}
    with pytest.raises(SystemExit, match="no time for train-forward-h64"):
        publish({"train-backward-h64": 2410})


def test_no_figure_is_typed():
    readme, performance = (pages.BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8")) for page in pages.PAGES[:2])
    speed = readme.partition("## Speed")[2].partition("\n## ")[0]
    assert speed and re.findall(r"\b\d+\.\d|\d ?(?:%|x\b|times|us\b|ms\b)", speed + performance) == []


def test_a_new_loss_reaches_the_readme_the_tables_and_the_plot(checkout):
    pytest.importorskip("matplotlib")
    run = stored_benchmark()
    row = next(row for row in run["rows"] if row["name"] == HEADLINE)
    rerun = run | {"rows": [row | {"microseconds": 10 * row["peer_microseconds"]}]}
    files = [saved(checkout / "all.json", run), saved(checkout / "one.json", rerun)]
    command.main(["--bench", *files, "--commit", "abc1234"], checkout)
    readme, performance = ((checkout / page).read_text(encoding="utf-8") for page in pages.PAGES[:2])
    assert "- 0.10: step, 16 heads, batch 1, 40K keys" in readme and "batch 1 to 128 | 0.10 to" in readme
    assert "`abc1234`" in performance and performance.count(f"| {HEADLINE} |") == 2
    assert pages.out_of_date(checkout, Results.read(checkout)) == []
    assert pages.out_of_date(ROOT, Results.read(checkout)) == ["README.md", "docs/performance.md", pages.PLOT]


def test_a_conformance_run_is_summarised_with_its_failures(checkout):
    statuses = [("a", "triton", "passed"), ("b", "triton", "failed"), ("a", "ascend_a2", "declined")]
    report = {"hardware": {"name": "NVIDIA H100"}, "versions": {"torch": "2.11"}, "size": "full", "filters": []}
    report["totals"] = {"not_run": 3}
    report["results"] = [{"case": case, "op": "topk", "backend": name, "status": word} for case, name, word in statuses]
    command.main(["--conformance", saved(checkout / "run.json", report), "--commit", "abc1234"], checkout)
    assert Results.read(checkout).conformance["backends"] == {"triton": {"topk": {"passed": 1, "failed": 1}}}
    support = (checkout / "docs/support.md").read_text(encoding="utf-8")
    for words in ("`abc1234`", "over the full cases", "| `triton` | 1 | 1 | 0 |", "Failed: b on triton", "3 were left"):
        assert words in support


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"device": "cpu"}, "was measured on cpu"),
        ({"peers": {"SGLang": "missing (it is not set)"}}, "measured without SGLang"),
        ({"rows": []}, "has no speedup for a decode step"),
    ],
)
def test_a_run_that_cannot_be_published_changes_nothing(checkout, changes, message):
    run = saved(checkout / "run.json", stored_benchmark() | changes)
    before = {path: path.read_bytes() for path in checkout.rglob("*") if path.is_file()}
    with pytest.raises(SystemExit, match=message):
        command.main(["--bench", run], checkout)
    assert {path: path.read_bytes() for path in checkout.rglob("*") if path.is_file()} == before
