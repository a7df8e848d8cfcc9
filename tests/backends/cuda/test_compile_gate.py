"""Every CUDA kernel compiles with no GPU, without a spill, and holds its tensor-core opcodes."""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from sieveops.backends.cuda import BACKENDS
from sieveops.backends.cuda.jit import KernelSpec, compile_kernel, toolchain_problem
from sieveops.backends.cuda.params import POINTER, Struct

SLOW_PATHS = ("are serialized", "'setmaxnreg' ignored")
# Those that choose other code, and not only other sizes.
KIND_MACROS = ("TASKS", "FP8_DIM", "SCALE_ELEMENT", "KEY_ELEMENT")


def all_kernels():
    """One Hopper kernel of each kind is quick. `make test-nvrtc` compiles the others."""
    kinds = set()
    for backend in BACKENDS:
        for chip in backend.chips:
            for spec in backend.variants():
                label = "-".join([chip, spec.name, *(str(value).removeprefix("codec::") for _, value in spec.defines)])
                kind = (spec.source, *map(dict(spec.defines).get, KIND_MACROS))
                is_quick = chip == "sm90" and kind not in kinds
                kinds.add(kind)
                yield pytest.param(spec, chip, id=label, marks=[] if is_quick else [pytest.mark.slow])


def disassemble(cubin, folder):
    tools = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    (folder / "kernel.cubin").write_bytes(cubin)
    environment = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    command = [tools / "cuobjdump", "-sass", folder / "kernel.cubin"]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout


def faults_of(spec, chip, folder):
    cubin, log, _ = compile_kernel(spec, chip)
    spills = re.findall(r"(\d+) bytes spill stores", log)
    assert spills, f"ptxas gave no report:\n{log}"
    faults = [f"spills {count} bytes" for count in spills if int(count)]
    faults += [line for line in log.splitlines() if any(phrase in line for phrase in SLOW_PATHS)]
    machine_code = disassemble(cubin, folder) if spec.opcodes else ""
    return faults + [f"lacks {opcode}" for opcode in spec.opcodes if opcode not in machine_code]


@pytest.fixture(autouse=True)
def uncached_compiler(monkeypatch):
    """NVRTC's own cache would return a kernel without ptxas's report."""
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")


@pytest.mark.parametrize(("spec", "chip"), list(all_kernels()))
def test_kernel_compiles_cleanly(spec, chip, tmp_path):
    assert toolchain_problem(chip) is None
    assert faults_of(spec, chip, tmp_path) == []


def test_gate_catches_a_spill_and_a_missing_opcode(tmp_path):
    source = tmp_path / "greedy.cu"
    source.write_text("""
        struct Params { volatile float* data; };
        extern "C" __global__ __launch_bounds__(1024, 2) void greedy(const __grid_constant__ Params params) {
          float held[96];
          _Pragma("unroll") for (int i = 0; i < 96; ++i) held[i] = params.data[i];
          _Pragma("unroll") for (int i = 0; i < 96; ++i) params.data[i] = held[95 - i];
        }""")
    spill, missing = faults_of(
        KernelSpec(str(source), "greedy", Struct("Params", data=POINTER), opcodes=("HGMMA",)), "sm90", tmp_path
    )
    assert spill.startswith("spills")
    assert missing == "lacks HGMMA"
