"""Compiles CUDA C++ with NVRTC, which needs neither a GPU nor a toolkit."""

import hashlib
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sieveops.backends.cuda import disk_cache
from sieveops.backends.cuda.params import Struct

_ROOT = Path(__file__).parent
_REFLECT = "include/reflect.cuh"
_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
_OLDEST_NVRTC = {"sm90": (12, 3), "sm100": (12, 8), "sm103": (12, 9)}


class KernelSpec(NamedTuple):
    """One compiled variant of `extern "C" __global__ void <name>(const __grid_constant__ Params params)`.

    Attributes:
        source: the file's path under this package, which is also how sources name what they include.
        params: the fields of `Params`.
        defines: macros that make the variant.
        opcodes: SASS opcodes that the compiled kernel must hold.
    """

    source: str
    name: str
    params: Struct
    defines: tuple[tuple[str, int | str], ...] = ()
    opcodes: tuple[str, ...] = ()


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # holds ptxas's count of registers and spills
    ptx: bytes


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
    name = f"{spec.name}-{chip}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
    if folder := os.environ.get("SIEVEOPS_CUDA_DEBUG_DIR"):
        return _compile_for_debugging(spec, chip, Path(folder).expanduser() / name)
    cubin = disk_cache.load(f"{name}.bin")
    if cubin is None:
        cubin = compile_kernel(spec, chip).cubin
        disk_cache.save(f"{name}.bin", cubin)
    return cubin


def _compile_for_debugging(spec: KernelSpec, chip: str, stem: Path) -> bytes:
    cubin, log, ptx = compile_kernel(spec, chip, line_info=True)
    report = f"{spec.source} {' '.join(_options(spec, chip))}\n{log}"
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, content in ((".cubin", cubin), (".ptx", ptx), (".log", report.encode())):
        stem.with_suffix(suffix).write_bytes(content)
    return cubin


def compile_kernel(spec: KernelSpec, chip: str, *, line_info: bool = False) -> Compiled:
    from cuda.bindings import nvrtc

    headers, options = _headers(spec.source), [option.encode() for option in _options(spec, chip)]
    if line_info:  # with whole paths, so that a profiler finds the sources
        headers = {name: f'#line 1 "{(_ROOT / name).as_posix()}"\n{text}' for name, text in headers.items()}
        options.append(b"--generate-line-info")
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
        ptx = bytearray(_unwrap(nvrtc.nvrtcGetPTXSize(program)))
        _unwrap(nvrtc.nvrtcGetPTX(program, ptx))
        return Compiled(bytes(cubin), log, bytes(ptx).rstrip(b"\0"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _program(spec: KernelSpec) -> str:
    signature = f"reflect::is_same<decltype({spec.name}), void({spec.params.name})>"
    lines = [f'#include "{name}"' for name in (spec.source, _REFLECT)]
    lines.append(f'static_assert({signature}, "{spec.name} must take one {spec.params.name}");')
    return "\n".join([*lines, *dict.fromkeys(spec.params.assertions()), ""])


def _options(spec: KernelSpec, chip: str) -> list[str]:
    defines = [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in spec.defines]
    return [f"--gpu-architecture={target_of(chip)}", "--std=c++17", "-default-device", "--ptxas-options=-v", *defines]


@cache
def _headers(source: str) -> dict[str, str]:
    """A source and all that it includes, by name."""
    found: dict[str, str] = {}
    pending = [source, _REFLECT]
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
