"""Builds SGLang's top-k, a peer of `sieveops bench`, for an H100 SXM. Needs pip, nvcc and apache-tvm-ffi, but no GPU.

Prints the library's path, for SIEVEOPS_SGLANG_TOPK.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RELEASE = "sglang==1.0.1"
KERNELS = "sglang/kernels/jit"
# The last two are how many clusters of 8 and of 16 blocks the card holds at once.
MACROS = {"SGL_CUDA_ARCH": 900, "SGL_TOPK_MODE": 1, "SGL_TOPK_V2_MAX_C8_OCC2": 30, "SGL_TOPK_V2_MAX_C16_OCC1": 7}
SOURCE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "csrc/deepseek_v4/topk_v2.cuh"

using Topk = sglang::TopKKernel<true>;
TVM_FFI_DLL_EXPORT_TYPED_FUNC(topk_plan, Topk::plan);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(topk_transform_paged, Topk::transform_paged);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(topk_transform_ragged, Topk::transform_ragged);
"""


def fetch_kernels(folder: Path) -> Path:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*download, "--dest", str(folder), RELEASE], check=True, stdout=sys.stderr)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(KERNELS)])
    return folder / KERNELS


def compile_library(kernels: Path, tvm_ffi: Path, library: Path) -> None:
    source = kernels / "exports.cu"
    source.write_text(SOURCE)
    command = ["nvcc", str(source), "-o", str(library), "--shared", "--cudart=shared", "-Xcompiler=-fPIC"]
    command += ["-O3", "-std=c++20", "--expt-relaxed-constexpr", "-gencode=arch=compute_90a,code=sm_90a"]
    command += [f"-I{kernels / 'include'}", f"-I{tvm_ffi / 'include'}", f"-L{tvm_ffi / 'lib'}", "-ltvm_ffi"]
    subprocess.run(command + [f"-D{name}={value}" for name, value in MACROS.items()], check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", type=Path, default="build/sglang_topk.so", help="default: %(default)s")
    library = parser.parse_args().library.resolve()
    tvm_ffi = importlib.util.find_spec("tvm_ffi")
    if tvm_ffi is None or tvm_ffi.origin is None:
        sys.exit("tvm_ffi is missing: pip install apache-tvm-ffi==0.1.11")
    if not shutil.which("nvcc"):
        sys.exit("nvcc is not on PATH")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            compile_library(fetch_kernels(Path(folder)), Path(tvm_ffi.origin).parent, library)
        except subprocess.CalledProcessError as error:
            sys.exit(str(error))
    print(library)


if __name__ == "__main__":
    main()
