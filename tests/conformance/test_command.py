"""`sieveops conformance`, its pytest form, and the example plugin."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sieveops._cli import main
from sieveops._conformance.case import SMALL, choose
from sieveops._conformance.cases import all_cases
from sieveops._data.formats import FORMATS
from sieveops._ops.catalog import OPS
from sieveops.dispatch import Support

ROOT = Path(__file__).parents[2]
WINDOWS = ("--op", "window_indices", "--small")


@pytest.fixture
def conformance(tmp_path):
    """Runs the command on the CPU, and returns its exit status and its JSON report."""

    def run(*words):
        path = tmp_path / "report.json"
        status = main(["conformance", "--device", "cpu", "--report", str(path), *words])
        return status, json.loads(path.read_text())

    return run


def python(*words, cwd, path=(), **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path])), **variables}
    done = subprocess.run([sys.executable, *words], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_names_are_distinct_and_the_small_cases_cover_every_op_and_format():
    assert len({case.name for case in all_cases()}) == len(all_cases())
    small = choose(all_cases(), SMALL)
    assert {case.op for case in small} == set(OPS)
    assert {f"{op}/format/{format}" for op in ("store", "gather") for format in FORMATS} <= {c.name for c in small}


def test_the_sanitizer_script_names_cases_that_it_can_run():
    _, *named = (ROOT / "ci/sanitize").read_text().partition("cases=(")[2].partition(")")[0].split()
    assert named
    assert set(named) <= {case.name for case in all_cases() if not case.gpus}


@pytest.mark.parametrize("size", [["--small"], pytest.param(["--full"], marks=pytest.mark.slow)], ids=str)
def test_the_torch_backend_passes_and_declines_nothing(conformance, size):
    status, report = conformance("--backend", "torch", *size)
    assert status == 0
    assert report["totals"] == {"passed": len(report["results"]), "failed": 0, "declined": 0, "not_run": 0}
    assert report["hardware"]["chip"] == "cpu"
    assert {"sieveops", "python", "torch"} <= report["versions"].keys()


def test_a_failure_prints_a_command_that_reproduces_it(conformance, fake_backend, capsys):
    fake_backend("window_indices", lambda call, right: call.out.fill_(-1))
    status, report = conformance("--backend", "fake", "--seed", "7", *WINDOWS)
    failure = next(each for each in report["results"] if each["status"] == "failed")
    assert status == 1
    assert f"$ {failure['command']}" in capsys.readouterr().out
    words = shlex.split(failure["command"])
    status, again = conformance(*words[words.index("conformance") + 1 :])
    assert status == 1
    assert [each["message"] for each in again["results"]] == [failure["message"]]


def test_a_declined_case_is_not_a_passed_one(conformance, fake_backend, capsys):
    fake_backend("window_indices", None, lambda combination: Support.no("needs a quantum chip"))
    status, report = conformance("--backend", "fake", *WINDOWS)
    assert status == 1
    assert {(each["status"], *each["reasons"]) for each in report["results"]} == {("declined", "needs a quantum chip")}
    assert "needs a quantum chip" in capsys.readouterr().out
    status, both = conformance("--backend", "torch,fake", *WINDOWS)
    assert status == 0
    assert both["totals"]["passed"] == both["totals"]["declined"] == report["totals"]["declined"]


@pytest.mark.parametrize("jobs", ["0", "2"])
def test_no_case_is_a_failure(conformance, jobs):
    assert conformance("--case", "no such case", "--jobs", jobs)[0] == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("accident", "message"), [(lambda: os._exit(3), "died with status 3"), (lambda: time.sleep(60), "hung for 3 s")]
)
def test_a_crash_or_a_hang_costs_one_case(conformance, fake_backend, accident, message):
    fake_backend("window_indices", lambda call, right: accident() if call.window == 1 else right(call))
    status, report = conformance("--backend", "fake,torch", "--jobs", "2", "--timeout", "3", *WINDOWS)
    (failure,) = (each for each in report["results"] if each["status"] != "passed")
    assert (status, failure["case"], failure["backend"]) == (1, "window_indices/shape/9x1", "fake")
    assert message in failure["message"]
    assert report["totals"]["not_run"] == 0


def test_a_run_that_is_cut_short_reports_and_fails(conformance, fake_backend):
    fake_backend("window_indices", lambda call, right: time.sleep(60))
    status, report = conformance("--backend", "fake", "--time-limit", "0.5", *WINDOWS)
    assert status == 1
    assert report["totals"]["not_run"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--backend", "nonesuch"], "unknown backend 'nonesuch'"),
        (["--device", "cuda:99", "--jobs", "0"], "cuda:99"),
        (["--device", "abacus", "--jobs", "0"], "abacus"),
        (["--report", "no/such/folder/report.json"], "cannot write no/such/folder/report.json"),
    ],
)
def test_bad_arguments_are_named(capsys, words, message):
    assert main(["conformance", *words]) == 2
    assert message in capsys.readouterr().err


def test_pytest_runs_the_same_cases_from_anywhere(tmp_path):
    variables = {
        "SIEVEOPS_CONFORMANCE_DEVICE": "cpu",
        "SIEVEOPS_CONFORMANCE_SIZE": "small",
        "SIEVEOPS_BACKEND": "torch",
    }
    output = python("-m", "pytest", "--pyargs", "sieveops.conformance", "-k", "localize", cwd=tmp_path, **variables)
    assert f"{len(choose(all_cases(), SMALL, ['localize']))} passed" in output


def test_the_example_plugin_is_selected_once_installed_and_conforms(tmp_path):
    source, site = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source"), tmp_path / "site"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", str(site)]
    python("-m", "pip", "install", *options, str(source), cwd=tmp_path)
    program = (
        "import sys, torch, sieveops as so; from sieveops._cli import main;"
        "assert so.explain(so.topk, torch.ones(1, 4), 2).backend == 'example';"
        "sys.exit(main('conformance --backend example --device cpu --op topk --report report.json'.split()))"
    )
    python("-c", program, cwd=tmp_path, path=[site])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["totals"]["passed"] > 100
    reasons = {reason for each in report["results"] for reason in each.get("reasons", ())}
    assert reasons == {"does not declare the feature column_starts", "does not implement force_ends"}
