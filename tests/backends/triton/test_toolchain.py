"""A machine on which Triton could build no kernel is declined, with the reason."""

import pytest
import torch

from sieveops.backends.cuda.sm100 import Sm100Backend
from sieveops.backends.triton import TritonBackend
from sieveops.backends.triton.lib import internals, toolchain
from sieveops.dispatch import Combination, Hardware
from tests.backends.triton.test_selection import ATTENTION, LOGITS


def answer(chip, combination=ATTENTION, backend=TritonBackend):
    return backend().supports_combination(combination._replace(hardware=Hardware(chip, "cuda")))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", script(tmp_path / "cc", "exit 0"))


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize("chip", ["sm80", "sm90", "sm103", "sm121", "gfx942"])
def test_whole_toolchain_is_accepted(compiler, chip):
    assert answer(chip)


@pytest.mark.parametrize("chip", ["sm80", "gfx942"])
def test_no_c_compiler(no_compiler, chip):
    for op in ("topk", "store", "sparse_attention"):
        (reason,) = answer(chip, ATTENTION._replace(op=op)).reasons
        assert reason == "needs a C compiler to build Triton's launchers: install gcc or clang, or set CC"


def test_blackwell_declines_only_its_triton_ops_without_a_c_compiler(no_compiler, monkeypatch):
    monkeypatch.setattr(Sm100Backend, "hardware_objections", lambda self, hardware: [])
    for combination in (ATTENTION, LOGITS, LOGITS._replace(op="indexer_topk")):
        assert "needs a C compiler" in answer("sm100", combination, Sm100Backend).reasons[0]
    assert answer("sm100", Combination("topk", None, torch.float32, k=8), Sm100Backend)


def test_compiler_that_is_named_but_absent(monkeypatch):
    monkeypatch.setenv("CC", "/no/such/cc")
    assert "cannot run '/no/such/cc'" in answer("sm80").reasons[0]


def test_compiler_without_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", script(tmp_path / "cc", "echo 'Python.h: No such file' >&2; exit 1"))
    assert answer("sm80").reasons[0].endswith("fails: Python.h: No such file")


def test_chip_that_tritons_assembler_does_not_know(compiler, monkeypatch, tmp_path):
    """As in Triton 3.6, whose assembler still calls SM110 by its old name."""
    ptxas = script(tmp_path / "ptxas", "echo \"'sm_100','sm_100a','sm_101','sm_120'\"")
    monkeypatch.setattr(internals, "assembler_for", lambda capability: ptxas)
    assert answer("sm120")
    assert answer("sm110").reasons == (
        f"needs a later Triton for sm110: its assembler {ptxas} does not know that chip",
    )


@pytest.mark.gpu
def test_this_machine_is_accepted():
    major, minor = torch.cuda.get_device_capability()
    assert toolchain.toolchain_problem(0 if torch.version.hip else 10 * major + minor) is None
