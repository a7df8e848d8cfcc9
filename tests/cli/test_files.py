"""The files that commands write."""

import json
import resource
import sys
from pathlib import Path

import pytest

from sieveops._cli import main

LOAD = ["bench", "--load", str(Path(__file__).parents[1] / "release/v1/bench.json")]
CONFORMANCE = ["conformance", "--device", "cpu", "--backend", "torch", "--op", "window_indices", "--small"]
WRITERS = [(LOAD, "--json", "run.json"), (LOAD, "--plot", "run.svg"), (CONFORMANCE, "--report", "report.json")]


@pytest.mark.parametrize(("command", "flag", "name"), WRITERS, ids=["json", "plot", "report"])
def test_a_full_disk_gives_one_line_and_leaves_the_earlier_file(command, flag, name, tmp_path, capsys):
    path, limits = tmp_path / name, resource.getrlimit(resource.RLIMIT_FSIZE)
    assert main([*command, flag, str(path)]) == 0
    earlier = path.read_bytes()
    capsys.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main([*command, flag, str(path)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, capsys.readouterr().err) == (2, f"sieveops {command[0]}: cannot write {path}: File too large\n")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], earlier)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_device_is_written_in_place_and_a_full_stdout_gives_one_line(capsys, monkeypatch):
    assert main([*LOAD, "--json", "/dev/full"]) == 2
    assert capsys.readouterr().err == "sieveops bench: cannot write /dev/full: No space left on device\n"
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(LOAD) == 2
    assert capsys.readouterr().err == "sieveops bench: [Errno 28] No space left on device\n"


def test_a_tilde_is_the_home_folder_and_a_link_and_permissions_survive(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    target, link = tmp_path / "target.json", tmp_path / "link.json"
    target.touch(0o600)
    link.symlink_to(target)
    assert main([*LOAD, "--json=~/link.json"]) == 0
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600 and json.loads(target.read_bytes())["rows"]
    assert main(["bench", "--load=~/link.json"]) == 0
