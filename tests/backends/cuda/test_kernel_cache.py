"""The disk cache of compiled kernels survives races, damage and a folder that cannot be written."""

import logging
import multiprocessing

import pytest

from sieveops.backends.cuda import jit
from sieveops.backends.cuda.jit import KernelSpec, cubin_for
from sieveops.backends.cuda.params import POINTER, Struct

SOURCE = """
struct Params { int* out; };
extern "C" __global__ void fill(const __grid_constant__ Params params) { params.out[threadIdx.x] = VALUE; }
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SIEVEOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def spec(tmp_path, folder):
    (tmp_path / "fill.cu").write_text(SOURCE)
    return KernelSpec(str(tmp_path / "fill.cu"), "fill", Struct("Params", out=POINTER), (("VALUE", 1),))


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_kernel = [], jit.compile_kernel
    monkeypatch.setattr(jit, "compile_kernel", lambda *args: seen.append(args) or compile_kernel(*args))
    return seen


def test_second_request_compiles_nothing(spec, compilations):
    assert cubin_for(spec, "sm90") == cubin_for(spec, "sm90")
    assert len(compilations) == 1


def test_key_covers_options_chip_compiler_and_source(spec, folder, tmp_path, monkeypatch):
    cubin_for(spec, "sm90")
    cubin_for(spec._replace(defines=(("VALUE", 2),)), "sm90")
    cubin_for(spec, "sm100")
    monkeypatch.setattr(jit, "_nvrtc_version", lambda: (99, 0))
    cubin_for(spec, "sm90")
    (tmp_path / "fill.cu").write_text(SOURCE.replace("VALUE", "VALUE + 1"))
    jit._headers.cache_clear()
    cubin_for(spec, "sm90")
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:100], lambda data: data[:-1] + b"?"])
def test_damaged_file_is_replaced(spec, folder, compilations, damage):
    cubin = cubin_for(spec, "sm90")
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cubin_for(spec, "sm90") == cubin_for(spec, "sm90") == cubin
    assert len(compilations) == 2


def test_unwritable_folder_costs_only_a_warning(spec, folder, caplog):
    folder.write_text("a file where the folder should be stops even root")
    with caplog.at_level(logging.WARNING, "sieveops"):
        assert cubin_for(spec, "sm90") == cubin_for(spec, "sm90")
    (record,) = caplog.records
    assert "SIEVEOPS_CACHE_DIR" in record.getMessage()


def test_racing_processes_leave_one_whole_file(spec, folder, compilations):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([jit.__name__])
    with context.Pool(8) as pool:
        cubins = pool.starmap(cubin_for, [(spec, "sm90")] * 8, chunksize=1)
    assert set(cubins) == {cubin_for(spec, "sm90")}
    assert len(list(folder.iterdir())) == 1
    assert not compilations


@pytest.mark.parametrize(("variable", "below"), [("SIEVEOPS_CACHE_DIR", "x"), ("XDG_CACHE_HOME", "x/sieveops")])
def test_tilde_means_the_home_folder(spec, tmp_path, monkeypatch, variable, below):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SIEVEOPS_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/x")
    cubin_for(spec, "sm90")
    assert len(list((tmp_path / "home" / below).glob("*.bin"))) == 1
    assert not (tmp_path / "~").exists()


def test_debug_folder_gets_ptx_and_line_information_and_the_cache_does_not(spec, folder, tmp_path, monkeypatch):
    plain = cubin_for(spec, "sm90")
    with monkeypatch.context() as debugging:
        debugging.setenv("SIEVEOPS_CUDA_DEBUG_DIR", str(tmp_path / "debug"))
        cubin = cubin_for(spec, "sm90")
    kept = {file.suffix: file.read_bytes() for file in (tmp_path / "debug").iterdir()}
    assert kept[".cubin"] == cubin
    assert b".debug_line" in cubin and b".debug_line" not in plain
    assert b".loc" in kept[".ptx"] and spec.source.encode() in kept[".ptx"]
    assert b"-DVALUE=1" in kept[".log"]
    assert cubin_for(spec, "sm90") == plain
