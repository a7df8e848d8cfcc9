"""`sparse_attention` on Hopper: one or two launches, which read the caches in place and need no scratch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.checks import INT32_MAX
from sieveops._dispatch.prepared import Prepared
from sieveops.backends.cuda.batch_view import batch_addresses, batch_view
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import address, load
from sieveops.backends.cuda.sm90.attention import few_heads, many_heads
from sieveops.backends.cuda.sm90.attention.plan import ALL_KEYS, Keys, Shape
from sieveops.backends.cuda.sm90.attention.schedule import schedule
from sieveops.dispatch import Combination, SparseAttentionCall

features = (
    "q_rope",
    "counts",
    "sink",
    "no_indices",
    "extra_cache",
    "value_dim",
    "batch_invariant",
    "return_lse",
    "return_max",
)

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


@Prepared
def run(call: SparseAttentionCall) -> Callable[[SparseAttentionCall], None]:
    q, rope, out = call.q, call.q_rope, call.out
    if _needs_copy(q) or _needs_copy(out) or (rope is not None and (rope.shape[2] != _TAIL_DIM or _needs_copy(rope))):
        return _run_on_copies
    rows, heads, dim = q.shape
    tail_offset = 2 * (dim - _TAIL_DIM)
    q_strides, tail_strides, out_strides = (tensor.stride()[:2] for tensor in (q, q if rope is None else rope, out))
    main = _source_shape(call.cache, call.indices, call.batch, rows)
    extra = None
    if call.extra_cache is not None:
        extra = _source_shape(call.extra_cache, call.extra_indices, call.extra_batch, rows)
    keys = _KEYS[call.cache.format, dim if rope is None else dim + _TAIL_DIM]
    columns = main.width + (extra.width if extra else 0)
    scalars, device = (call.scale * _LOG2_E, 2 if extra else 1, heads), q.get_device()
    launches = [
        (
            load(plan.spec, device),
            ((plan.blocks, 1, 1), plan.threads, plan.shared_bytes),
            (*scalars, plan.head_groups, plan.splits, part.start * plan.head_groups, part.stop * plan.head_groups),
            plan.splits,
        )
        for part, plan in schedule(Shape(keys, rows, heads, columns, device), call.batch_invariant)
    ]

    def launch(call: SparseAttentionCall) -> None:
        q, out = call.q.data_ptr(), call.out.data_ptr()
        tail = q + tail_offset if call.q_rope is None else call.q_rope.data_ptr()
        if (q | tail | out) & 15:
            return _run_on_copies(call)
        second: tuple[int, ...] = _NO_SOURCE
        if extra and call.extra_cache is not None:
            second = extra.fields(call.extra_cache, call.extra_indices, call.extra_counts, call.extra_batch)
        tensors = (
            *main.fields(call.cache, call.indices, call.counts, call.batch),
            *second,
            *(q, *q_strides, tail, *tail_strides, out, *out_strides),
            *(address(call.sink), address(call.out_lse), address(call.out_max)),
        )
        for kernel, geometry, settings, cluster in launches:
            kernel.launch(*geometry, *tensors, *settings, cluster=cluster)

    return launch


def _needs_copy(tensor: Tensor) -> bool:
    """The kernels need the heads of a `[T, H, D]` tensor to lie multiples of 16 bytes apart."""
    return bool((tensor.stride(0) | tensor.stride(1)) & 7)


def _run_on_copies(call: SparseAttentionCall) -> None:
    q = call.q if call.q_rope is None else torch.cat((call.q, call.q_rope), 2)
    out = call.out.new_empty(call.out.shape)
    run(replace(call, q=q.new_empty(q.shape).copy_(q), q_rope=None, out=out))
    call.out.copy_(out)


class _SourceShape(NamedTuple):
    """The fields of a `KeySource` that are not addresses."""

    batch_sizes: tuple[int, ...]
    strides: tuple[int, int, int]
    width: int  # the most keys that a row can take from it

    def fields(
        self, cache: PagedCache, indices: Tensor | None, counts: Tensor | None, batch: Batch | None
    ) -> tuple[int, ...]:
        keys = (cache.fields.values.data_ptr(), address(indices), address(counts))
        return (*batch_addresses(batch), *self.batch_sizes, *keys, *self.strides, self.width)


def _source_shape(cache: PagedCache, indices: Tensor | None, batch: Batch | None, rows: int) -> _SourceShape:
    values = cache.fields.values
    page_stride, token_stride = (stride * values.element_size() for stride in values.stride()[:2])
    if indices is None:
        assert batch is not None
        index_stride, width = 0, min(batch.length_limit(cache), INT32_MAX)
    else:
        index_stride, width = indices.stride(0), indices.shape[1]
    return _SourceShape(batch_view(batch, cache, rows)[4:], (page_stride, token_stride, index_stride), width)
