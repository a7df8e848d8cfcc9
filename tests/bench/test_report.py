"""`sieveops bench --load`, on files as users really save them."""

import io
import json
import sys

import pytest

from sieveops._cli import main

STEP = {"name": "step-h16-b1", "backend": "auto", "ran_on": "cuda_sm90", "microseconds": 20, "limit": 4}
STEP |= {"peer": "A+B", "peer_microseconds": 36.0, "target": 1.75, "gate": True, "verdict": "met"}
RUN = {"device": "H100 \N{TRADE MARK SIGN}", "sieveops": "1", "torch": "2", "peers": {}, "rows": [STEP]}


@pytest.fixture
def load(tmp_path, capsys):
    def run(stored, *words, encoding="utf-8"):
        (tmp_path / "run.json").write_bytes(json.dumps(stored, ensure_ascii=False).encode(encoding))
        return main(["bench", "--load", str(tmp_path / "run.json"), *map(str, words)]), *capsys.readouterr()

    return run


def test_an_earlier_run_becomes_markdown_and_a_plot(load, tmp_path):
    pytest.importorskip("matplotlib")
    stored = RUN | {"rows": [STEP, {"name": "logits-b1", "backend": "auto", "error": "it broke"}]}
    status, printed, _ = load(stored, "--rows", "step-*", "--markdown", "--plot", tmp_path / "a.svg")
    assert (status, printed.splitlines()[2:]) == (0, ["| step-h16-b1 | cuda_sm90 | 20.0 | 36.0 | 1.80 | 5.00 | A+B |"])
    drawing = (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert "1.80x" in drawing and "step, 16 heads, batch 1" in drawing


def test_an_old_files_targets_are_kept_and_not_shown(load, tmp_path):
    _, printed, _ = load(RUN | {"commit": "abc"}, "--json", tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_bytes())
    assert STEP.items() <= again["rows"][0].items() and again["commit"] == "abc"
    assert not any(word in printed for word in ("1.75", "met", "target", "*"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_encoding_changes_nothing(load, encoding):
    assert load(RUN, encoding=encoding) == load(RUN) and load(RUN)[0] == 0


def test_an_ascii_terminal_gets_escapes(load, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert load(RUN)[0] == 0
    assert terminal.buffer.getvalue().startswith(rb"H100 \u2122, sieveops 1")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (RUN | {"rows": [STEP | {"microseconds": "20"}]}, 'rows[0].microseconds must be a number, got "20"'),
        (RUN | {"rows": [STEP, STEP | {"name": None}]}, "rows[1].name must be text, got null"),
        (RUN | {"rows": [{"name": "a"}]}, "rows[0].backend must be text"),
        (RUN | {"rows": [STEP | {"limit": True}]}, "rows[0].limit must be a number, got true"),
        (RUN | {"rows": [STEP | {"peer_microseconds": float("nan")}]}, "peer_microseconds must be finite"),
        (RUN | {"rows": [STEP | {"microseconds": 10**400}]}, "rows[0].microseconds must be finite"),
        (RUN | {"rows": [STEP | {"peer_times": {"A": []}}]}, "rows[0].peer_times['A'] must be a number"),
        (RUN | {"rows": [7]}, "rows[0] must be an object"),
        (RUN | {"rows": None}, "rows must be a list"),
        (RUN | {"peers": []}, "peers must be an object"),
        ([RUN], "must be an object"),
    ],
)
def test_a_wrong_field_is_named_in_one_line(load, stored, message):
    status, printed, error = load(stored)
    assert (status, printed, error.count("\n")) == (2, "", 1) and message in error
