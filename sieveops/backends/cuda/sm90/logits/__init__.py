"""`indexer_logits` on Hopper's fp8 tensor cores."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._formats import E4M3
from sieveops.backends.cuda._batch_view import BATCH_VIEW, batch_view
from sieveops.backends.cuda._jit import KernelSpec
from sieveops.backends.cuda._launch import Kernel, load, multiprocessors
from sieveops.dispatch import Combination, IndexerLogitsCall, IndexerTopkCall

_FORMATS = ("fp8_index", "fp8_index_split", "fp8")
_OUTPUTS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_PADDED_HEADS = (16, 32, 64)
_PASS_COLUMNS = 64
_ROW_BYTES = 128
_TILE_KEYS = 128


class _Shape(NamedTuple):
    """How a block is built; params.cuh explains the fields."""

    warpgroups: int
    passes: int
    stages: int
    blocks_per_sm: int
    mode: int = 2
    regular: int = 0
    prefetch: int = 64
    launched: int = 0
    pad: int = 0

    def shared_bytes(self, padded_heads: int, passes: int) -> int:
        warps, rows = 4 * self.warpgroups, self.passes * _PASS_COLUMNS // padded_heads
        stage = 32 * (_ROW_BYTES + 4) + 20
        before_queries = self.stages * warps * stage + 320 * self.passes + 8 * warps + 48
        return -(-before_queries // 1024) * 1024 + passes * _PASS_COLUMNS * _ROW_BYTES


_FEW_ROWS = _Shape(warpgroups=1, passes=4, stages=1, blocks_per_sm=3, regular=1)
_MANY_ROWS = _Shape(warpgroups=3, passes=16, stages=1, blocks_per_sm=1)


def objections(combination: Combination) -> list[str]:
    reasons = []
    if combination.dtype != E4M3:
        reasons.append(f"needs q in {E4M3}, got {combination.dtype}")
    if combination.format not in _FORMATS:
        reasons.append(f"needs a cache in {' or '.join(_FORMATS)}, got {combination.format}")
    if combination.heads > _PADDED_HEADS[-1]:
        reasons.append(f"needs at most {_PADDED_HEADS[-1]} heads, got {combination.heads}")
    if combination.dim > _ROW_BYTES or combination.dim % 16:
        reasons.append(f"needs a dim that is a multiple of 16 up to {_ROW_BYTES}, got {combination.dim}")
    if combination.alignment < 16:
        reasons.append(f"needs keys aligned to 16 bytes, got {combination.alignment}")
    return reasons


def variants() -> Iterator[KernelSpec]:
    for shape in (_FEW_ROWS, _MANY_ROWS):
        yield from (_spec(shape, heads, dtype) for heads in _PADDED_HEADS for dtype in _OUTPUTS)


def run(call: IndexerLogitsCall) -> None:
    view = batch_view(call.batch, call.cache, call.q.shape[0])
    score_rows(call, aligned_queries(call.q), view, call.out, clean=call.clean)


def aligned_queries(q: Tensor) -> Tensor:
    """The kernel copies queries 16 bytes at a time."""
    row_stride, head_stride, _ = q.stride()
    return q.clone(memory_format=torch.contiguous_format) if (q.data_ptr() | row_stride | head_stride) % 16 else q


def score_rows(
    call: IndexerLogitsCall | IndexerTopkCall,
    q: Tensor,
    view: tuple[int, ...],
    out: Tensor,
    *,
    first_row: int = 0,
    clean: bool = False,
    skipped_length: int = 0,
) -> None:
    """Fills `out` with the logits of the rows from `first_row`. Rows no longer than `skipped_length` may be left."""
    _, table, bounds, _, _, _, num_rows, requests, rows_each, ratio, limit, page_size, page_shift, _ = view
    rows, width = out.shape
    heads, device = q.shape[1], out.get_device()
    padded_heads = 64 if heads > 32 else 32 if heads > 16 else 16
    most_rows = rows if bounds else min(rows_each, rows)
    passes = -(-most_rows * padded_heads // _PASS_COLUMNS)
    is_regular = table and not bounds and rows == num_rows and page_shift >= 5 and limit > skipped_length
    keys, _, scales, _ = call.cache.fields
    is_regular = is_regular and keys.stride(1) == call.cache.dim == 128 and scales.stride(1) * scales.itemsize == 4
    shape = _FEW_ROWS if is_regular and passes <= _FEW_ROWS.passes and requests * (limit + 256) < 2**33 else _MANY_ROWS
    group_rows = shape.passes * _PASS_COLUMNS // padded_heads

    if bounds:
        first_request, groups_each, groups = 0, 0, requests + rows // group_rows
    else:
        first_request, groups_each = first_row // rows_each, -(-most_rows // group_rows)
        groups = ((first_row + rows - 1) // rows_each - first_request + 1) * groups_each
    if limit <= skipped_length:
        groups = 0
        if not clean:
            return

    kernel, blocks, shared_bytes = _launcher(shape, padded_heads, min(passes, shape.passes), out.dtype, device)
    keys, _, scales, _ = call.cache.fields
    assert scales is not None
    weights, dim, key_strides = call.weights, call.cache.dim, keys.stride()
    keys_reused = num_rows > requests * group_rows
    can_prefetch = table and (ratio or not bounds) and rows == num_rows and key_strides[1] == dim and not keys_reused
    kernel.launch(
        (blocks, 1, 1),
        128 * shape.warpgroups,
        shared_bytes,
        *view,
        q.data_ptr(),
        weights.data_ptr(),
        out.data_ptr(),
        keys.data_ptr(),
        scales.data_ptr(),
        *q.stride()[:2],
        weights.stride(0),
        out.stride(0) * out.itemsize,
        *key_strides[:2],
        scales.stride(0) * scales.itemsize,
        scales.stride(1) * scales.itemsize,
        width if clean else 0,
        heads,
        dim,
        first_row,
        first_row + rows,
        first_request,
        groups_each,
        groups,
        skipped_length,
        keys_reused,
        (requests - 1).bit_length(),
        min(page_size & -page_size, shape.prefetch) if can_prefetch else 0,
    )


@cache
def _launcher(shape: _Shape, padded_heads: int, passes: int, dtype: torch.dtype, device: int) -> tuple[Kernel, int, int]:
    kernel = load(_spec(shape, padded_heads, dtype), device)
    blocks = (shape.launched or shape.blocks_per_sm) * multiprocessors(device)
    return kernel, blocks, max(shape.shared_bytes(padded_heads, passes), shape.pad << 10)


def _spec(shape: _Shape, padded_heads: int, dtype: torch.dtype) -> KernelSpec:
    defines = (
        *((name.upper(), value) for name, value in shape._asdict().items() if name not in ("launched","prefetch","pad")),
        ("HEADS", padded_heads),
        ("OUTPUT", _OUTPUTS[dtype]),
        ("SHARED_BYTES", shape.shared_bytes(padded_heads, shape.passes)),
    )
    return KernelSpec("sm90/logits/kernel.cu", "indexer_logits", BATCH_VIEW + "5P9q11i", defines, ("QGMMA",))
