"""Compiles CUDA C++ with NVRTC, which needs neither a GPU nor a toolkit."""

import hashlib
import re
import struct
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sieveops.backends.cuda import disk_cache

_ROOT = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
_OLDEST_NVRTC = {"sm90": (12, 3), "sm100": (12, 8), "sm103": (12, 9)}


class KernelSpec(NamedTuple):
    """One compiled variant of `extern "C" __global__ void <name>(const __grid_constant__ Params params)`.

    Attributes:
        source: the file's path under this package, which is also how sources name what they include.
        params: the `struct` format of `Params`, with native alignment.
        defines: macros that make the variant.
        opcodes: SASS opcodes that the compiled kernel must hold.
    """

    source: str
    name: str
    params: str
    defines: tuple[tuple[str, int | str], ...] = ()
    opcodes: tuple[str, ...] = ()


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # holds ptxas's count of registers and spills


class CompileError(RuntimeError):
    """NVRTC refused a kernel."""


def target_of(chip: str) -> str:
    """NVRTC's name for a chip such as "sm90". Hopper's matrix instructions need its own target."""
    return "sm_90a" if chip == "sm90" else f"sm_{chip[2:]}"


@cache
def toolchain_problem(chip: str) -> str | None:
    """Why kernels cannot be compiled for this chip here, if they cannot."""
    try:
        version = _nvrtc_version()
    except ImportError as error:
        return f"needs cuda-python's bindings (pip install cuda-bindings): {error}"
    except Exception as error:  # the bindings raise several types for a library that does not load
        return f"needs the NVRTC library, which comes with PyTorch's CUDA builds: {str(error).splitlines()[0]}"
    oldest = _OLDEST_NVRTC.get(chip, (12, 0))
    if version < oldest:
        return f"needs NVRTC {oldest[0]}.{oldest[1]} or later for {chip}, found {version[0]}.{version[1]}"
    return None


def cubin_for(spec: KernelSpec, chip: str) -> bytes:
    """The kernel's machine code, from the disk cache if it is there."""
    inputs = (_program(spec), sorted(_headers(spec.source).items()), _options(spec, chip), _nvrtc_version())
    name = f"{spec.name}-{chip}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.bin"
    cubin = disk_cache.load(name)
    if cubin is None:
        cubin = compile_kernel(spec, chip).cubin
        disk_cache.save(name, cubin)
    return cubin


def compile_kernel(spec: KernelSpec, chip: str) -> Compiled:
    from cuda.bindings import nvrtc

    headers, options = _headers(spec.source), [option.encode() for option in _options(spec, chip)]
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = _unwrap(nvrtc.nvrtcCreateProgram(_program(spec).encode(), b"main.cu", len(headers), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytearray(_unwrap(nvrtc.nvrtcGetProgramLogSize(program)))
        _unwrap(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.decode(errors="replace").rstrip("\0")
        if status:
            raise CompileError(f"NVRTC could not compile {spec.source} {dict(spec.defines)} for {chip}:\n{log}")
        cubin = bytearray(_unwrap(nvrtc.nvrtcGetCUBINSize(program)))
        _unwrap(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(bytes(cubin), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _program(spec: KernelSpec) -> str:
    size = struct.calcsize(spec.params)
    return (
        f'#include "{spec.source}"\n'
        f"static_assert(sizeof(Params) == ({size} + alignof(Params) - 1) / alignof(Params) * alignof(Params),\n"
        f'              "Params differs from the format that packs it");\n'
    )


def _options(spec: KernelSpec, chip: str) -> list[str]:
    defines = [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in spec.defines]
    return [f"--gpu-architecture={target_of(chip)}", "--std=c++17", "-default-device", "--ptxas-options=-v", *defines]


@cache
def _headers(source: str) -> dict[str, str]:
    """A source and all that it includes, by name."""
    found: dict[str, str] = {}
    pending = [source]
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = (_ROOT / name).read_text(encoding="utf-8")
            pending += _INCLUDE.findall(found[name])
    return found


@cache
def _nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def _unwrap(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]
