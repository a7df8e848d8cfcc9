"""`indexer_logits` on Hopper's fp8 tensor cores."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sieveops._data.elements import E4M3
from sieveops._data.formats import find_format
from sieveops._ops.block_logits import BlockLogitsCall
from sieveops.backends.cuda.batch_view import batch_view, with_tensors_of
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import Values
from sieveops.backends.cuda.partition import Partition, prepared_by_partition
from sieveops.backends.cuda.sm90.logits import shapes
from sieveops.dispatch import Combination, IndexerLogitsCall, IndexerTopkCall

features = ("out_dtype",)

ScoringCall = IndexerLogitsCall | IndexerTopkCall | BlockLogitsCall
Scorer = Callable[[ScoringCall, Tensor, Values, Tensor], None]  # takes aligned q, a `batch_view` and out


def objections(combination: Combination) -> list[str]:
    reasons = []
    if combination.dtype != E4M3:
        reasons.append(f"needs q in {E4M3}, got {combination.dtype}")
    assert combination.cache is not None
    form = shapes.key_form(find_format(combination.cache.format).layout(combination.cache.dim), combination.alignment)
    if form is None:
        reasons.append(f"needs MXFP4 keys, or e4m3 with one fp32 scale or four ue8m0 scales, got {combination.format}")
    elif form != shapes.KeyForm() and combination.out_dtype in (torch.float16, torch.bfloat16):
        got = f"{combination.format} aligned to {combination.alignment}"
        reasons.append(f"needs fp32 scales and 16-byte alignment for logits in {combination.out_dtype}, got {got}")
    if combination.heads > shapes.PADDED_HEADS[-1]:
        reasons.append(f"needs at most {shapes.PADDED_HEADS[-1]} heads, got {combination.heads}")
    if combination.dim > shapes.ROW_BYTES or combination.dim % 16:
        reasons.append(f"needs a dim that is a multiple of 16 up to {shapes.ROW_BYTES}, got {combination.dim}")
    if combination.alignment < 4:
        reasons.append(f"needs keys aligned to 4 bytes, got {combination.alignment}")
    return reasons


def notes(combination: Combination) -> tuple[str, ...]:
    cache = combination.cache
    if cache and cache.addressing == "paged" and not shapes.holds_key_runs(cache.page_size):
        return (f"slower in decode, as each key is looked up: use pages of 32, 64 and so on, got {cache.page_size}",)
    return ()


def variants() -> Iterator[KernelSpec]:
    return shapes.variants()


@prepared_by_partition
def run(call: IndexerLogitsCall, partition: Partition) -> Callable[[IndexerLogitsCall], None]:
    score = prepare_rows(call, call.out, partition, clean=call.clean)
    view = batch_view(call.batch, call.cache, call.q.shape[0])
    return lambda call: score(call, aligned_queries(call.q), with_tensors_of(call.batch, view), call.out)


def aligned_queries(q: Tensor) -> Tensor:
    """The kernels copy queries 16 bytes at a time."""
    row_stride, head_stride, _ = q.stride()
    return q.clone(memory_format=torch.contiguous_format) if (q.data_ptr() | row_stride | head_stride) % 16 else q


def prepare_rows(
    call: ScoringCall,
    out: Tensor,
    partition: Partition,
    *,
    first_row: int = 0,
    clean: bool = False,
    skipped_length: int = 0,
) -> Scorer:
    """What fills a tensor like `out` with the logits of the rows from `first_row`, for calls like this one.

    Rows no longer than `skipped_length` may be left.
    """
    (num_rows, heads, _), rows, device = call.q.shape, out.shape[0], out.get_device()
    limit = call.batch.length_limit(call.cache)
    if limit <= skipped_length and not clean:
        return lambda *_: None
    form = shapes.key_form(call.cache.layout, call.cache._alignment)
    assert form is not None
    plan = shapes.plan(call.batch, call.cache, form, heads, num_rows, range(first_row, first_row + rows))
    kernel = load(plan.shape.spec(plan.padded_heads, out.dtype, form), device)
    blocks = plan.shape.blocks_per_sm * partition.sms
    grid, threads = (blocks if clean else min(blocks, plan.most_blocks), 1, 1), plan.shape.threads
    shared_bytes, fill = plan.shared_bytes, prepare_params(call, out, plan.groups, first_row, clean, skipped_length)
    return lambda call, q, view, out: kernel.launch(grid, threads, shared_bytes, fill(call, q, view, out))


def prepare_params(
    call: ScoringCall,
    out: Tensor,
    groups: shapes.Groups,
    first_row: int = 0,
    clean: bool = False,
    skipped_length: int = 0,
) -> Callable[[ScoringCall, Tensor, Values, Tensor], Values]:
    """What fills `Params` from a `Scorer`'s arguments."""
    (_, heads, dim), (rows, width), (keys, scales) = call.q.shape, out.shape, _keys_and_scales(call)
    fill = shapes.PARAMS.partial(
        weights_stride=call.weights.stride(0),
        out_stride=out.stride(0) * out.itemsize,
        key_page_stride=keys.stride(0),
        key_stride=keys.stride(1),
        scale_page_stride=scales.stride(0) * scales.itemsize,
        scale_stride=scales.stride(1) * scales.itemsize,
        clean_width=width if clean else 0,
        heads=heads,
        dim=dim,
        first_row=first_row,
        end_row=first_row + rows,
        skipped_length=skipped_length,
        **groups._asdict(),
    )

    def params(call: ScoringCall, q: Tensor, view: Values, out: Tensor) -> Values:
        (keys, scales), (q_row_stride, q_head_stride, _) = _keys_and_scales(call), q.stride()
        return fill(
            batch=view,
            q=q.data_ptr(),
            weights=call.weights.data_ptr(),
            out=out.data_ptr(),
            keys=keys.data_ptr(),
            scales=scales.data_ptr(),
            q_row_stride=q_row_stride,
            q_head_stride=q_head_stride,
        )

    return params


def _keys_and_scales(call: ScoringCall) -> tuple[Tensor, Tensor]:
    keys, _, scales, _ = call.cache.fields
    assert scales is not None
    return keys, scales
