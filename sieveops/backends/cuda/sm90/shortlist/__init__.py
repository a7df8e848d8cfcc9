"""`indexer_topk` that selects while it scores: a long row keeps a shortlist of candidates, and not its logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.chunks import runs
from sieveops._torch_internals import raw_gpu_empty
from sieveops.backends.cuda.batch_view import batch_view, with_tensors_of
from sieveops.backends.cuda.launch import address, load
from sieveops.backends.cuda.params import Values
from sieveops.backends.cuda.partition import Partition
from sieveops.backends.cuda.sm90 import logits
from sieveops.backends.cuda.sm90.logits import shapes
from sieveops.backends.cuda.sm90.shortlist import kernels, sizes
from sieveops.backends.cuda.topk import rows as topk
from sieveops.dispatch import IndexerTopkCall


def objections(k: int, alignment: int) -> list[str]:
    """Beyond those of the logits kernels."""
    reasons = []
    if k > sizes.MOST_K:
        reasons.append(f"needs k of at most {sizes.MOST_K} to select while scoring, got {k}")
    if alignment < 16:
        reasons.append(f"needs keys aligned to 16 bytes to select while scoring, got {alignment}")
    return reasons


def plan(call: IndexerTopkCall) -> sizes.Sizes:
    return sizes.plan(call.q.shape[0], call.batch.length_limit(call.cache), call.k, call.max_workspace_bytes)


def prepare(call: IndexerTopkCall, partition: Partition) -> Callable[[IndexerTopkCall], None]:
    rows, sized = call.q.shape[0], plan(call)
    parts = [_Run(call, sized, part, partition) for part in runs(rows, sized.run_rows)]
    first_view = batch_view(call.batch, call.cache, rows)

    def launch(call: IndexerTopkCall) -> None:
        scratch = allocate(sized)
        q, view = logits.aligned_queries(call.q), with_tensors_of(call.batch, first_view)
        lists = kernels.LISTS.fill(
            **state_addresses(scratch, sized),
            keep_from=address(call.keep_from),
            width=sized.width,
            k=call.k,
            keep_first=call.keep_first,
            keep_last=call.keep_last,
        )
        for part in parts:
            part.launch(call, q, view, scratch, lists)

    return launch


def allocate(sized: sizes.Sizes) -> Tensor:
    """A run's slots, and then the arrays of `Shortlists`."""
    scratch: Tensor = raw_gpu_empty((sized.run_rows * (sized.width + sizes.STATE_WORDS),), (1,), torch.int32)
    return scratch


def state_addresses(scratch: Tensor, sized: sizes.Sizes) -> dict[str, int]:
    first, array = scratch.data_ptr() + 4 * sized.run_rows * sized.width, 4 * sized.run_rows
    return {"gates": first, "counts": first + 4 * array, "strides": first + 5 * array, "failed": first + 6 * array}


def _has_key_runs(cache: PagedCache, batch: Batch) -> bool:
    """Whether the 32 keys of any warp's tile lie end to end."""
    values, key_bytes = cache.fields.values, cache.layout.values.num_bytes
    if cache.dim != shapes.ROW_BYTES or (cache.page_size > 1 and values.stride(1) != key_bytes):
        return False
    return values.stride(0) == cache.page_size * key_bytes if batch.block_table is None else cache.page_size % 32 == 0


class _Run:
    """The launches for one run of rows."""

    def __init__(self, call: IndexerTopkCall, sized: sizes.Sizes, part: slice, partition: Partition) -> None:
        num_rows, heads, _ = call.q.shape
        first, rows, device = part.start, part.stop - part.start, partition.device
        padded_heads, form = shapes.pad_heads(heads), shapes.key_form(call.cache.layout, call.cache._alignment)
        assert form is not None
        self._rows, self._stride, self._sms, self._shape = (
            rows,
            sized.stride,
            partition.sms,
            kernels.SCANS[padded_heads],
        )
        self._scan, self._finish = load(kernels.scan(padded_heads, form), device), load(kernels.FINISH, device)
        self._has_key_runs = _has_key_runs(call.cache, call.batch)
        if sized.stride:
            self._gates, self._rescore = load(kernels.GATES, device), load(kernels.rescore(padded_heads, form), device)

        slots = torch.empty(rows, sized.width, dtype=torch.float32, device="meta")
        group_rows = self._shape.passes * shapes.PASS_COLUMNS // padded_heads
        groups = shapes.general_groups(call.batch, call.cache, num_rows, range(first, part.stop), group_rows)
        skipped_length = call.k if call.out_scores is None else 0
        self._sampling = logits.prepare_params(call, slots, groups, first, skipped_length=sized.width)
        self._scoring = logits.prepare_params(call, slots, groups, first, skipped_length=skipped_length)
        self._gating = kernels.GATE_PARAMS.partial(first_row=first, rows=rows, margin=sizes.GATE_MARGIN)
        self._picking = topk.prepare_params(
            slots, call.k, call.out, call.out_scores, first, sizes.MOST_CANDIDATES, from_batch=True
        )
        strides = call.out.stride(0), 0 if call.out_scores is None else call.out_scores.stride(0)
        self._offsets = [4 * first * stride for stride in strides]
        self._rescoring = kernels.RESCORE_PARAMS.partial(out_stride=strides[0], out_scores_stride=strides[1])

    def launch(self, call: IndexerTopkCall, q: Tensor, view: Values, scratch: Tensor, lists: Values) -> None:
        slots, scoring = scratch.data_ptr(), self._scoring(call, q, view, scratch)
        results = {
            "out": call.out.data_ptr() + self._offsets[0],
            "out_scores": address(call.out_scores) + self._offsets[1],
        }
        if self._stride:
            self._launch_scan(self._sampling(call, q, view, scratch), lists, self._stride)
            grid = (-(-self._rows * 32 // kernels.GATE_THREADS), 1, 1)
            self._gates.launch(grid, kernels.GATE_THREADS, 0, self._gating(batch=view, lists=lists, slots=slots))
        self._launch_scan(scoring, lists, 0)
        params = kernels.FINISH_PARAMS.fill(
            picking=self._picking(scores=slots, batch=view, **results),
            lists=lists,
            resident_blocks=kernels.FINISH_BLOCKS_PER_SM * self._sms,
        )
        self._finish.launch((self._rows, 1, 1), topk.THREADS, topk.shared_bytes_for(sizes.MOST_CANDIDATES), params)
        if self._stride:
            shape, params = kernels.RESCORE, self._rescoring(scoring=scoring, lists=lists, **results)
            grid = (min(self._rows, shape.blocks_per_sm * self._sms), 1, 1)
            self._rescore.launch(grid, shape.threads, shape.shared_bytes(shape.passes), params)

    def _launch_scan(self, scoring: Values, lists: Values, stride: int) -> None:
        shape, has_key_runs = self._shape, self._has_key_runs and not stride
        params = kernels.SCAN_PARAMS.fill(scoring=scoring, lists=lists, stride=stride, has_key_runs=has_key_runs)
        self._scan.launch((self._sms, 1, 1), shape.threads, shape.shared_bytes(shape.passes), params)
