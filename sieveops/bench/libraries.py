"""Loads the peers' libraries, or says why one is missing."""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

DEEP_GEMM, SGLANG, FLASH_MLA, VLLM_FLASH_MLA = "DeepGEMM", "SGLang", "FlashMLA", "vLLM's FlashMLA"
TOPK_VARIABLE, VLLM_VARIABLE = "SIEVEOPS_SGLANG_TOPK", "SIEVEOPS_VLLM_FLASHMLA"
_VLLM_NAMESPACE = "_flashmla_C"


def _path_in(variable: str) -> str:
    if not os.environ.get(variable):
        raise LookupError(f"{variable} is not set")
    return os.path.expanduser(os.environ[variable])


def _load_deep_gemm() -> Any:
    module = import_module("deep_gemm")
    if hasattr(module, "set_pdl"):
        module.set_pdl(True)  # dependent launch, as SGLang runs it
    return module


def _load_sglang() -> Any:
    path = _path_in(TOPK_VARIABLE)
    return import_module("tvm_ffi").load_module(path)


def _load_vllm() -> Any:
    torch.ops.load_library(_path_in(VLLM_VARIABLE))
    return getattr(torch.ops, _VLLM_NAMESPACE)


_LOADERS: dict[str, Callable[[], Any]] = {
    DEEP_GEMM: _load_deep_gemm,
    SGLANG: _load_sglang,
    FLASH_MLA: functools.partial(import_module, "flash_mla"),
    VLLM_FLASH_MLA: _load_vllm,
}


@functools.cache
def load(name: str) -> Any:
    """The library, or the exception that kept it from loading."""
    try:
        return _LOADERS[name]()
    except Exception as error:  # a library built for another torch or CUDA fails in many ways
        return error


def is_loaded(name: str) -> bool:
    return not isinstance(load(name), Exception)


def describe_libraries() -> dict[str, str]:
    """Each one's version, or why it is missing."""
    return {name: _describe(name) for name in _LOADERS}


def _describe(name: str) -> str:
    if not is_loaded(name):
        return f"missing ({load(name)})"
    return str(getattr(load(name), "__version__", "loaded")) if name in (DEEP_GEMM, FLASH_MLA) else "loaded"
