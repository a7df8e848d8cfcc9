"""Whether this machine has what Triton needs to build a kernel, so that a backend can decline before it fails."""

import os
import shutil
import subprocess
import sysconfig
from functools import cache

from sieveops.backends.triton.lib import internals


def toolchain_problem(capability: int) -> str | None:
    """`capability` is an NVIDIA GPU's, and 0 for AMD's."""
    if not internals.has_own_builder():
        compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
        if compiler is None:
            return "needs a C compiler to build Triton's launchers: install gcc or clang, or set CC"
        if problem := _compiler_problem(compiler):
            return problem
    return _assembler_problem(internals.assembler_for(capability), capability) if capability else None


@cache
def _compiler_problem(compiler: str) -> str | None:
    command = [compiler, "-E", "-I", sysconfig.get_path("include", "posix_prefix"), "-x", "c", "-"]
    try:
        done = subprocess.run(
            command, input=b"#include <Python.h>\n", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
    except OSError as error:
        return f"needs a C compiler to build Triton's launchers, and cannot run {compiler!r}: {error.strerror}"
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        return f"needs a C compiler that finds Python's headers (python3-dev on Debian), and {compiler} fails: {cause}"
    return None


@cache
def _assembler_problem(ptxas: str, capability: int) -> str | None:
    if f"sm_{capability}'".encode() in subprocess.run([ptxas, "--help"], capture_output=True).stdout:
        return None
    return f"needs a later Triton for sm{capability}: its assembler {ptxas} does not know that chip"
