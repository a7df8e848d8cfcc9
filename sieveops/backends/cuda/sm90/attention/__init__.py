"""`sparse_attention` on Hopper: one launch, which reads the caches in place and needs no scratch."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from sieveops._batch import Batch
from sieveops._cache import PagedCache
from sieveops._checks import INT32_MAX
from sieveops.backends.cuda._batch_view import batch_view
from sieveops.backends.cuda._jit import KernelSpec
from sieveops.backends.cuda._launch import Kernel, address, load
from sieveops.backends.cuda.sm90.attention import few_heads, many_heads
from sieveops.backends.cuda.sm90.attention._plan import ALL_KEYS, Keys, Plan, Shape
from sieveops.dispatch import Combination, SparseAttentionCall

_VALUE_DIM = 512
_TAIL_DIM = 64
_LOG2_E = math.log2(math.e)
_KERNEL_FORMATS = {
    "bf16": "bf16",
    "fp16": "fp16",
    "fp8_ds_mla": "fp8_mla",
    "fp8_ds_mla_nope": "fp8_mla",
    "fp8_ds_v4": "fp8_v4",
}
_KEYS = {
    (name, dim): Keys(format, dim > _VALUE_DIM)
    for name, format in _KERNEL_FORMATS.items()
    for dim in (_VALUE_DIM, _VALUE_DIM + _TAIL_DIM)
}
_NO_SOURCE = (0,) * 21


def objections(combination: Combination) -> list[str]:
    cache, extra = combination.cache, combination.extra_cache
    assert cache is not None
    if cache.format not in _KERNEL_FORMATS:
        return [f"needs a cache in {', '.join(_KERNEL_FORMATS)}, got {cache.format}"]
    reasons = []
    dtype = torch.float16 if cache.format == "fp16" else torch.bfloat16
    if combination.dtype != dtype:
        reasons.append(f"needs q in {dtype} on format {cache.format}, got {combination.dtype}")
    if (cache.format, combination.dim) not in _KEYS:
        reasons.append(f"needs keys 512 or 576 wide, got {combination.dim}")
    if combination.value_dim != _VALUE_DIM:
        reasons.append(f"needs value_dim {_VALUE_DIM}, got {combination.value_dim}")
    if extra and _KERNEL_FORMATS.get(extra.format) != _KERNEL_FORMATS[cache.format]:
        reasons.append(f"needs extra_cache in the cache's format, {cache.format}, got {extra.format}")
    if (alignment := min(cache.alignment, (extra or cache).alignment)) < 16:
        reasons.append(f"needs cache rows aligned to 16 bytes, got {alignment}")
    return reasons


def variants() -> Iterator[KernelSpec]:
    return (spec for keys in ALL_KEYS for design in (few_heads, many_heads) for spec in design.variants(keys))


def run(call: SparseAttentionCall) -> None:
    q, tail = call.q, call.q_rope
    if tail is not None and tail.shape[2] != _TAIL_DIM:
        q, tail = torch.cat((q, tail), 2), None
    rows, heads, dim = q.shape
    q, q_rows = _aligned(q)
    if tail is None:
        tail_rows = (q_rows[0] + 2 * (dim - _TAIL_DIM), q_rows[1], q_rows[2])
    else:
        tail, tail_rows = _aligned(tail)
        dim += _TAIL_DIM
    out, out_rows = _aligned(call.out)

    source, columns = _key_source(call.cache, call.indices, call.counts, call.batch, rows)
    extra: tuple[int, ...] = _NO_SOURCE
    if call.extra_cache is not None:
        extra, more = _key_source(call.extra_cache, call.extra_indices, call.extra_counts, call.extra_batch, rows)
        columns += more
    keys = _KEYS[call.cache.format, dim]
    kernel, plan = _choose(keys, rows, heads, columns, call.batch_invariant, q.get_device())
    kernel.launch(
        (plan.blocks, 1, 1),
        plan.threads,
        plan.shared_bytes,
        *source,
        *extra,
        *q_rows,
        *tail_rows,
        *out_rows,
        address(call.sink),
        address(call.out_lse),
        address(call.out_max),
        call.scale * _LOG2_E,
        1 if call.extra_cache is None else 2,
        heads,
        plan.head_groups,
        plan.splits,
        cluster=plan.cluster,
    )
    if out is not call.out:
        call.out.copy_(out)


@lru_cache(maxsize=4096)
def _choose(keys: Keys, rows: int, heads: int, columns: int, batch_invariant: bool, device: int) -> tuple[Kernel, Plan]:
    shape = Shape(keys, rows, heads, columns, device)
    if batch_invariant:
        plan = (few_heads if heads <= 32 else many_heads).invariant_plan(shape)
    else:
        designs = (few_heads,) if heads <= 16 else (few_heads, many_heads)
        plan = min((plan for design in designs for plan in design.plans(shape)), key=lambda plan: plan.microseconds)
    return load(plan.spec, device), plan


def _aligned(tensor: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """A `[T, H, D]` tensor whose heads begin at multiples of 16 bytes, copied if need be, and its `HeadRows`."""
    pointer, (row_stride, head_stride, _) = tensor.data_ptr(), tensor.stride()
    if pointer & 15 or (row_stride | head_stride) & 7:
        return _aligned(tensor.new_empty(tensor.shape).copy_(tensor))
    return tensor, (pointer, row_stride, head_stride)


def _key_source(
    cache: PagedCache, indices: Tensor | None, counts: Tensor | None, batch: Batch | None, rows: int
) -> tuple[tuple[int, ...], int]:
    """A `KeySource`, and the most keys that a row can take from it."""
    values = cache.fields.values
    page_stride, token_stride, _ = values.stride()
    size = values.element_size()
    if indices is None:
        assert batch is not None
        pointer, stride, width = 0, 0, min(batch.length_limit(cache), INT32_MAX)
    else:
        pointer, stride, width = indices.data_ptr(), indices.stride(0), indices.shape[1]
    fields = (values.data_ptr(), pointer, address(counts), page_stride * size, token_stride * size, stride, width)
    return batch_view(batch, cache, rows) + fields, width
