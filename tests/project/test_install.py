"""Installing sieveops leaves a vendor's toolchain alone, and whatever is then missing says how to get it."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

import sieveops as so
from sieveops._cli import info, main
from sieveops.backends.cuda.jit import toolchain_problem
from sieveops.dispatch import Combination, Hardware, backends

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def names(requirements):
    return {Requirement(each).name for each in requirements}


def test_no_toolchain_is_required_but_by_its_own_extra():
    extras = PROJECT["optional-dependencies"]
    assert names(PROJECT["dependencies"]) == {"torch", "numpy", "pluggy", "pytest", "tqdm"}
    for package, extra in (("triton", "triton"), ("cuda-bindings", "cuda")):
        assert [name for name, requirements in extras.items() if package in names(requirements)] == [extra]


def test_a_refusal_says_how_to_get_what_is_missing(monkeypatch):
    for package in ("triton", "cuda", "cuda.bindings"):
        monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr("sieveops.backends.cuda.jit._nvrtc_version", lambda: __import__("cuda.bindings"))
    toolchain_problem.cache_clear()
    try:
        for name in ("triton", "cuda_sm90"):
            answer = backends()[name].supports_combination(Combination("window_indices", Hardware("sm90", "cuda")))
            assert not answer and "pip install" in answer.reasons[0]
    finally:
        toolchain_problem.cache_clear()
        so.reload_env()


def test_info_says_how_to_get_a_package(monkeypatch, capsys):
    monkeypatch.setattr(info, "installed_builds", lambda package: {})
    assert main(["info", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert all(f"pip install 'sieveops[{extra}]'" in printed for extra in ("triton", "cuda", "ascend"))


def test_info_names_builds_that_overwrite_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    def install(name, version):
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    install("triton_ascend", "3.2.0")
    install("triton", "3.6.0")
    assert info._versions("triton").startswith("3.6.0 and 3.2.0 from triton-ascend: they overwrite each other")
