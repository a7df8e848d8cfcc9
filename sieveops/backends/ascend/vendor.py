"""Finds out which of torch_npu's ops can run here, and brings tensors into the form that they take."""

import ctypes
import os
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sieveops._ascend_setup import SET_UP_CANN, load_torch_npu

ATTENTION = "npu_sparse_flash_attention"
QUANTIZED_ATTENTION = "npu_kv_quant_sparse_flash_attention"
INDEXER = "npu_lightning_indexer"
QUANTIZED_INDEXER = "npu_quant_lightning_indexer"
MERGE = "npu_attention_update"
SCATTER = "npu_scatter_nd_update_"

# The CANN kernel behind each op, and the arguments that we need its schema to have.
_NEEDS = {
    ATTENTION: ("aclnnSparseFlashAttention", {"attention_mode", "return_softmax_lse"}),
    QUANTIZED_ATTENTION: ("aclnnKvQuantSparseFlashAttention", {"attention_mode", "quant_scale_repo_mode"}),
    INDEXER: ("aclnnLightningIndexer", {"sparse_count", "return_value"}),
    QUANTIZED_INDEXER: ("aclnnQuantLightningIndexer", {"sparse_count"}),
    MERGE: ("aclnnAttentionUpdate", set()),
    SCATTER: ("aclnnScatterNdUpdate", set()),
}
_SINKS_KERNEL = "aclnnSparseFlashAttentionV2"


def op(name: str) -> Any:
    return getattr(torch.ops.npu, name).default


@cache
def obstacle(name: str) -> str | None:
    """Why an op cannot run on this machine and what to do about it, or None."""
    try:
        load_torch_npu()
    except ValueError as error:
        return str(error)
    kernel, arguments = _NEEDS[name]
    if not hasattr(torch.ops.npu, name):
        return f"this torch_npu has no {name}: upgrade it to 2.9.0 or later"
    if missing := arguments - _argument_names(name):
        return f"this torch_npu's {name} lacks {', '.join(sorted(missing))}: upgrade it to 2.9.0 or later"
    if not has_kernel(kernel):
        return f"CANN is missing or too old, as no libopapi library has {kernel}: {SET_UP_CANN}"
    return None


@cache
def takes_sinks() -> bool:
    """Read from the schema, since torch_npu's features do not follow its version numbers."""
    return "sinks" in _argument_names(ATTENTION) and has_kernel(_SINKS_KERNEL)


@cache
def cann_release() -> tuple[int, ...]:
    """Such as (9, 0); or (), which is below them all, if CANN does not say."""
    version = import_module("torch_npu.utils").get_cann_version("CANN")
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _argument_names(name: str) -> set[str]:
    return {argument.name for argument in op(name)._schema.arguments}


def has_kernel(kernel: str) -> bool:
    """With an old CANN an op is registered and fails only when called, so look where torch_npu will."""
    for library in _kernel_libraries():
        try:
            if hasattr(ctypes.CDLL(str(library), os.RTLD_LAZY), kernel):
                return True
        except OSError:
            continue
    return False


def _kernel_libraries() -> Iterator[Path]:
    yield Path("libopapi.so")
    if home := os.environ.get("ASCEND_HOME_PATH"):
        yield from sorted(Path(home, "lib64").glob("libopapi_*.so"))
    if packages := os.environ.get("ASCEND_OPP_PATH"):
        yield from sorted(Path(packages, "vendors").glob("*/op_api/lib/libcust_opapi.so"))
    for package in filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")):
        yield Path(package, "op_api/lib/libcust_opapi.so")


def padded_heads(heads: int, allowed: tuple[int, ...]) -> int:
    return next(count for count in allowed if count >= heads)


def pad_heads(tensor: Tensor, allowed: tuple[int, ...]) -> Tensor:
    """`[T, H, ...]` made contiguous, with zero heads up to the next allowed count."""
    missing = padded_heads(tensor.shape[1], allowed) - tensor.shape[1]
    if missing == 0:
        return tensor.contiguous()
    return torch.cat((tensor, tensor.new_zeros((len(tensor), missing, *tensor.shape[2:]))), 1)


def count_from_one(count: int, device: torch.device) -> Tensor:
    """The cumulative query lengths of `count` requests of one row each."""
    return torch.arange(1, count + 1, dtype=torch.int32, device=device)
