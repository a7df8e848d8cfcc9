"""The three kernels' variants and parameters."""

from functools import cache
from typing import NamedTuple

import torch

from sieveops.backends.cuda.codec import constant
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, Struct

DTYPES = (torch.bfloat16, torch.float16)
SLICE_DIMS = {576: 192, 512: 128}  # for each width of keys, the channels of a block of `key_gradients`
QUERY_SHARED_BYTES = 227 << 10

SIZES = ("heads", "width", "num_keys", "row_shift", "columns", "slots", "parts", "part_words", "window_words")
VECTORS = Struct("Vectors", data=POINTER, row_stride=I64, head_stride=I64)
SCRATCH = Struct(
    "Scratch",
    **dict.fromkeys(("factors", "row_keys", "repeats", "row_tiles", "union_keys", "places", "bounds"), POINTER),
)
PARAMS = Struct(
    "Params",
    **dict.fromkeys(("q", "output", "grad_output"), VECTORS),
    **dict.fromkeys(("kv", "indices", "counts", "sink", "grad_lse", "lse"), POINTER),
    **dict.fromkeys(("key_stride", "index_stride", "grad_lse_stride", "lse_stride"), I64),
    **dict.fromkeys(("grad_q", "grad_kv", "delta"), POINTER),
    scratch=SCRATCH,
    scale=F32,
    rows=I32,
    **dict.fromkeys(SIZES, I32),
)


class Specs(NamedTuple):
    columns: KernelSpec
    queries: KernelSpec
    keys: KernelSpec


def key_shared_bytes(dim: int) -> int:
    """A slice of 256 queries and as many output gradients, and the ends of the block's share."""
    return 512 * SLICE_DIMS[dim] * 2 + 16


@cache
def specs(dtype: torch.dtype, dim: int) -> Specs:
    def product(folder: str, name: str, **macros: int) -> KernelSpec:
        defines: tuple[tuple[str, int | str], ...] = (("OPERAND", constant(dtype)), ("KEY_DIM", dim), *macros.items())
        return KernelSpec(f"sm90/backward/{folder}/kernel.cu", name, PARAMS, defines, ("HGMMA",))

    return Specs(
        KernelSpec("sm90/backward/find_columns.cu", "find_columns", PARAMS),
        product("queries", "query_gradients", SHARED_BYTES=QUERY_SHARED_BYTES),
        product("keys", "key_gradients", SLICE_DIM=SLICE_DIMS[dim], SHARED_BYTES=key_shared_bytes(dim)),
    )
