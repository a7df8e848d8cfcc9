"""`sparse_attention` on Hopper, which reads the caches in place."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sieveops._data.checks import INT32_MAX
from sieveops._data.key_source import KeySource
from sieveops.backends.cuda.batch_view import batch_view, with_tensors_of
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import address, load
from sieveops.backends.cuda.params import Fill
from sieveops.backends.cuda.partition import Partition, prepared_by_partition
from sieveops.backends.cuda.sm90.attention import balanced, few_heads, many_heads, prefill, refine_lse, slices
from sieveops.backends.cuda.sm90.attention.key_layout import KEY_LAYOUTS, VALUE_DIM, WIDTHS, holds_fp4
from sieveops.backends.cuda.sm90.attention.plan import GROUPS, HEAD_ROWS, KEY_SOURCE, PARAMS, Shape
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

_LOG2_E = math.log2(math.e)
_LONG_RUN = 64  # of rows
_NO_SOURCE = KEY_SOURCE.zeros


def objections(combination: Combination) -> list[str]:
    cache, extra = combination.cache, combination.extra_cache
    assert cache is not None
    keys = KEY_LAYOUTS.get((cache.format, VALUE_DIM))
    if keys is None:
        return [f"needs a cache in {', '.join(dict.fromkeys(name for name, _ in KEY_LAYOUTS))}, got {cache.format}"]
    reasons = []
    if combination.dtype != keys.operand.dtype:
        reasons.append(f"needs q in {keys.operand.dtype} on format {cache.format}, got {combination.dtype}")
    if combination.dim not in WIDTHS:
        reasons.append(f"needs keys 160, 512, 576 or 1088 wide, got {combination.dim}")
    elif combination.value_dim != (value_dim := WIDTHS[combination.dim][0]):
        reasons.append(f"needs value_dim {value_dim} on keys {combination.dim} wide, got {combination.value_dim}")
    if extra and KEY_LAYOUTS.get((extra.format, VALUE_DIM)) != keys:
        alike = " or ".join(name for (name, dim), each in KEY_LAYOUTS.items() if (dim, each) == (VALUE_DIM, keys))
        reasons.append(f"needs extra_cache in {alike} beside a cache in {cache.format}, got {extra.format}")
    if (alignment := min(cache.alignment, (extra or cache).alignment)) < 16:
        reasons.append(f"needs cache rows aligned to 16 bytes, got {alignment}")
    return reasons


def notes(combination: Combination) -> tuple[str, ...]:
    if combination.plain_topk or {"counts", "no_indices"} & combination.features:
        return ()
    return ("padding between valid indices takes as long as keys do: list the valid ones first",)


def variants() -> Iterator[KernelSpec]:
    for keys in dict.fromkeys(KEY_LAYOUTS.values()):
        designs = (slices,) if keys.is_sliced else (few_heads, many_heads, balanced, prefill)
        for design in (*designs, refine_lse):
            yield from design.variants(keys)


@prepared_by_partition
def run(call: SparseAttentionCall, partition: Partition) -> Callable[[SparseAttentionCall], None]:
    q, rope, out = call.q, call.q_rope, call.out
    keys = KEY_LAYOUTS[call.cache.format, call.dim]
    is_rope_awkward = rope is not None and (rope.shape[2] != keys.tail_dim or _needs_copy(rope))
    if _needs_copy(q) or _needs_copy(out) or is_rope_awkward:
        return _run_on_copies
    rows, heads, dim = q.shape
    tail_offset = 2 * (dim - keys.tail_dim)
    fill_q, fill_tail, fill_out = (
        HEAD_ROWS.partial(row_stride=each.stride(0), head_stride=each.stride(1))
        for each in (q, q if rope is None else rope, out)
    )
    fill_sources = [_prepare_source(source, rows) for source in call.sources]
    columns = sum(map(_most_keys, call.sources))
    may_be_skewed = any(_may_be_skewed(source, rows) for source in call.sources)
    shape = Shape(keys, rows, heads, columns, partition, may_be_skewed)
    parts = schedule(shape, call.batch_invariant)
    workers = parts[-1][1].workers
    route = None if workers else prefill.prepare(call, shape._replace(rows=len(parts[0][0])), parts[0][1])
    if call.return_lse and not call.is_partial:
        parts += ((range(rows), refine_lse.plan(shape)),)
    fp4_sources = sum(holds_fp4(source.cache) << which for which, source in enumerate(call.sources))
    scalars = {"scale_log2": call.scale * _LOG2_E, "heads": heads, "fp4_sources": fp4_sources}
    launches = [
        (
            load(plan.spec, partition.device),
            plan,
            PARAMS.partial(
                **scalars,
                num_sources=len(fill_sources),
                head_groups=plan.head_groups,
                splits=plan.splits,
                workers=workers,
                first_task=part.start * plan.head_groups,
                end_task=part.stop * plan.head_groups,
                list=0,
                groups=GROUPS.zeros,
            ),
        )
        for part, plan in (parts[1:] if route else parts)
    ]

    def launch(call: SparseAttentionCall) -> None:
        q, out = call.q.data_ptr(), call.out.data_ptr()
        tail = q + tail_offset if call.q_rope is None else call.q_rope.data_ptr()
        if (q | tail | out) & 15:
            return _run_on_copies(call)
        # `call.sources` would add a microsecond to each call.
        sources = fill_sources[0](call.cache, call.indices, call.counts, call.batch)
        if route:
            statistics = {"sink": address(call.sink), "lse": address(call.out_lse), "max": address(call.out_max)}
            tensors = {"q": fill_q(data=q), "q_tail": fill_tail(data=tail), "out": fill_out(data=out), **statistics}
            route(call, sources, scalars | tensors)
        if call.extra_cache is None:
            sources += _NO_SOURCE
        else:
            sources += fill_sources[1](call.extra_cache, call.extra_indices, call.extra_counts, call.extra_batch)
        scratch = call.out.new_empty(balanced.scratch_bytes(workers, heads), dtype=torch.uint8) if workers else None
        for kernel, plan, fill in launches:
            params = fill(
                sources=sources,
                q=fill_q(data=q),
                q_tail=fill_tail(data=tail),
                out=fill_out(data=out),
                sink=0 if call.sink is None else call.sink.data_ptr(),
                lse=0 if call.out_lse is None else call.out_lse.data_ptr(),
                max=0 if call.out_max is None else call.out_max.data_ptr(),
                scratch=0 if scratch is None else scratch.data_ptr(),
            )
            kernel.launch((plan.blocks, plan.workers or 1, 1), plan.threads, plan.shared_bytes, params, plan.splits)

    return launch


def _needs_copy(tensor: Tensor) -> bool:
    """The kernels need the heads of a `[T, H, D]` tensor to lie multiples of 16 bytes apart."""
    return bool((tensor.stride(0) | tensor.stride(1)) & 7)


def _run_on_copies(call: SparseAttentionCall) -> None:
    q = call.q if call.q_rope is None else torch.cat((call.q, call.q_rope), 2)
    out = call.out.new_empty(call.out.shape)
    run(replace(call, q=q.new_empty(q.shape).copy_(q), q_rope=None, out=out))
    call.out.copy_(out)


def _most_keys(source: KeySource) -> int:
    if source.indices is not None:
        return source.indices.shape[1]
    assert source.batch is not None
    return min(source.batch.length_limit(source.cache), INT32_MAX)


def _may_be_skewed(source: KeySource, rows: int) -> bool:
    """Indices bound a row's keys, and a prefill's long runs of like rows are spread over the blocks as they are."""
    return source.indices is None and source.batch is not None and rows < _LONG_RUN * source.batch.num_requests


def _prepare_source(source: KeySource, rows: int) -> Fill:
    """What fills a `KEY_SOURCE` from the four parts of any source with these shapes and strides."""
    values, view = source.cache.fields.values, batch_view(source.batch, source.cache, rows)
    fill = KEY_SOURCE.partial(
        page_stride=values.stride(0) * values.itemsize,
        token_stride=values.stride(1) * values.itemsize,
        index_stride=0 if source.indices is None else source.indices.stride(0),
        width=_most_keys(source),
    )
    return lambda cache, indices, counts, batch: fill(
        batch=with_tensors_of(batch, view),
        records=cache.fields.values.data_ptr(),
        indices=0 if indices is None else indices.data_ptr(),
        counts=0 if counts is None else counts.data_ptr(),
    )
