"""`sparse_attention_backward` on Hopper: three launches for each run of rows."""

from collections.abc import Callable, Iterator
from itertools import accumulate

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._ops.sparse_attention_backward import SparseAttentionBackwardCall
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import address, aligned, load
from sieveops.backends.cuda.params import Values
from sieveops.backends.cuda.partition import Partition, prepared_by_partition
from sieveops.backends.cuda.sm90.backward import kernels
from sieveops.backends.cuda.sm90.backward.plan import MOST_HEADS, MOST_PICKS, Plan
from sieveops.dispatch import Combination

features = ("counts", "sink", "grad_lse", "deterministic")

_VALUE_DIM = 512
_COLUMN_THREADS, _QUERY_THREADS, _KEY_THREADS = 1024, 512, 256


def objections(combination: Combination) -> list[str]:
    needs = (
        ("q in bf16 or fp16", combination.dtype, combination.dtype in kernels.DTYPES),
        ("keys 512 or 576 wide", combination.dim, combination.dim in kernels.SLICE_DIMS),
        (f"value_dim {_VALUE_DIM}", combination.value_dim, combination.value_dim == _VALUE_DIM),
        (f"at most {MOST_HEADS} heads", combination.heads, combination.heads <= MOST_HEADS),
        (f"at most {MOST_PICKS} picks a row", combination.k, combination.k <= MOST_PICKS),
    )
    return [f"needs {need}, got {value}" for need, value, is_met in needs if not is_met]


def variants() -> Iterator[KernelSpec]:
    return (spec for dtype in kernels.DTYPES for dim in kernels.SLICE_DIMS for spec in kernels.specs(dtype, dim))


@prepared_by_partition
def run(call: SparseAttentionBackwardCall, partition: Partition) -> Callable[[SparseAttentionBackwardCall], None]:
    (rows, heads, dim), width, num_keys = call.q.shape, call.indices.shape[1], len(call.kv)
    plan = Plan(rows, heads, dim, width, num_keys, call.deterministic, partition.sms)
    find_columns, queries, keys = (load(spec, partition.device) for spec in kernels.specs(call.q.dtype, dim))
    *starts, scratch_words = accumulate((plan.run_groups * words for words in plan.group_words.values()), initial=0)
    sizes = {name: getattr(plan, name) for name in kernels.SIZES}
    fill, run_rows = kernels.PARAMS.partial(scale=call.scale, **sizes), max(plan.run_groups << plan.row_shift, 1)

    def launch(call: SparseAttentionBackwardCall) -> None:
        q, kv, output, grad_output = map(aligned, (call.q, call.kv, call.output, call.grad_output))
        scratch = call.out.new_empty(scratch_words, dtype=torch.int32)
        places = {name: scratch.data_ptr() + 4 * start for name, start in zip(plan.group_words, starts, strict=True)}
        call.out_kv.zero_()
        for each in runs(rows, run_rows):
            first, count = each.start, each.stop - each.start
            params = fill(
                q=_vectors(q, first),
                output=_vectors(output, first),
                grad_output=_vectors(grad_output, first),
                kv=kv.data_ptr(),
                indices=_row(call.indices, first),
                counts=_row(call.counts, first),
                sink=address(call.sink),
                grad_lse=_row(call.grad_lse, first),
                lse=_row(call.lse, first),
                key_stride=kv.stride(0),
                index_stride=call.indices.stride(0),
                grad_lse_stride=0 if call.grad_lse is None else call.grad_lse.stride(0),
                lse_stride=call.lse.stride(0),
                grad_q=_row(call.out, first),
                grad_kv=call.out_kv.data_ptr(),
                delta=_row(call.out_delta, first),
                scratch=kernels.SCRATCH.fill(**places),
                rows=count,
            )
            find_columns.launch((plan.groups(count), 1, 1), _COLUMN_THREADS, plan.column_shared_bytes, params)
            queries.launch((plan.query_blocks(count), 1, 1), _QUERY_THREADS, kernels.QUERY_SHARED_BYTES, params)
            keys.launch(plan.key_grid, _KEY_THREADS, kernels.key_shared_bytes(dim), params)

    return launch


def _row(tensor: Tensor | None, row: int) -> int:
    return 0 if tensor is None else tensor.data_ptr() + row * tensor.stride(0) * tensor.itemsize


def _vectors(tensor: Tensor, first_row: int) -> Values:
    return kernels.VECTORS.fill(data=_row(tensor, first_row), row_stride=tensor.stride(0), head_stride=tensor.stride(1))
