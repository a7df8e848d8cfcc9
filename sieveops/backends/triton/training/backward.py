"""The backward ops, for a run of rows at a time.

A first kernel, which is each op's own, leaves the gradients of the dots `[rows, H, K]` in scratch. Two more multiply
them by the keys and by the queries. A pick's key gradient is summed over all heads before it is added to its key: by
atomics, or in the deterministic mode through scratch and a sort.
"""

from collections.abc import Iterator

import triton
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._ops.indexer_scores_backward import IndexerScoresBackwardCall
from sieveops._ops.sparse_attention_backward import SparseAttentionBackwardCall
from sieveops.backends.torch.training import add_rows
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import strided
from sieveops.backends.triton.training import backward_kernels as kernels
from sieveops.backends.triton.training.picks import COLUMNS, KEYS, head_block, stages_for, vectors, view_picks

_SCRATCH_BYTES = 256 << 20


class _Run:
    """A run of rows, with scratch for `planes` tensors of `[rows, H, K]` in q's dtype."""

    def __init__(
        self, device: Device, rows: slice, q: Tensor, keys: Tensor, indices: Tensor, counts: Tensor | None, planes: int
    ) -> None:
        self.rows, self.q, self._device, self._indices = rows, q[rows], device, indices[rows]
        self._count, self.heads, self._dim = self.q.shape
        self.picks = view_picks(keys, self._indices, None if counts is None else counts[rows])
        self._tiles, self._head_block = triton.cdiv(indices.shape[1], KEYS.value), head_block(self.heads)
        self._head_blocks = triton.cdiv(self.heads, self._head_block)
        self.scratch = q.new_empty((planes, self._count, self.heads, max(self._tiles, 1) * KEYS.value))

    def launch(self, kernel: object, each: int | None, arguments: tuple[object, ...], *constants: int) -> None:
        """With `each` programs a row, or one for each block of heads."""
        if programs := self._count * (self._head_blocks if each is None else each):
            shared, sizes = (self.picks, self.heads), (self._dim, self._head_block, *constants)
            self._device.run(Launch(kernel, (programs,), (*shared, *arguments), sizes, stages=stages_for(self.q.dtype)))

    def spread(self, grad_q: Tensor, grad_keys: Tensor, deterministic: bool, grad_output: Tensor | None = None) -> None:
        """From the dots' gradients in the first plane, and any values' weights in the second."""
        channel_blocks, grad_dots = triton.cdiv(self._dim, COLUMNS.value), vectors(self.scratch[0])
        self.launch(
            kernels.query_gradient_kernel, self._head_blocks * channel_blocks, (grad_dots, vectors(grad_q[self.rows]))
        )
        if len(grad_keys) == 0 or self._tiles == 0:
            return
        target = grad_keys.new_empty((self._indices.numel(), self._dim)) if deterministic else grad_keys
        values = self.q if grad_output is None else grad_output
        operands = (grad_dots, vectors(self.q), vectors(self.scratch[-1]), vectors(values))
        value_dim = 0 if grad_output is None else grad_output.shape[2]
        self.launch(
            kernels.key_gradient_kernel,
            self._tiles,
            (*operands, vectors(target[:, None]), int(deterministic)),
            value_dim,
        )
        if deterministic:
            add_rows(grad_keys, self._indices.flatten(), target, deterministic)


def _runs(
    device: Device, q: Tensor, keys: Tensor, indices: Tensor, counts: Tensor | None, planes: int, deterministic: bool
) -> Iterator[_Run]:
    num_rows, heads, dim = q.shape
    pick_bytes = planes * heads * q.itemsize + (4 * dim + 64 if deterministic else 0)
    step = max(_SCRATCH_BYTES // ((indices.shape[1] + KEYS.value) * pick_bytes), 1)
    return (_Run(device, rows, q, keys, indices, counts, planes) for rows in runs(num_rows, step))


def sparse_attention_backward(call: SparseAttentionBackwardCall, device: Device) -> None:
    call.out_kv.zero_()
    for run in _runs(device, call.q, call.kv, call.indices, call.counts, 2, call.deterministic):
        lse, grad_output = call.lse[run.rows], call.grad_output[run.rows]
        forward = kernels.Forward(
            q=vectors(run.q),
            output=vectors(call.output[run.rows]),
            lse=strided(lse),
            sink=lse if call.sink is None else call.sink,
            has_sink=int(call.sink is not None),
            scale=call.scale,
        )
        grad_lse = (strided(lse), 0) if call.grad_lse is None else (strided(call.grad_lse[run.rows]), 1)
        results = (*map(vectors, run.scratch), strided(call.out_delta[run.rows]))
        run.launch(
            kernels.attention_kernel, None, (forward, vectors(grad_output), *grad_lse, *results), grad_output.shape[2]
        )
        run.spread(call.out, call.out_kv, call.deterministic, grad_output)
        del run  # before the next one's scratch is allocated


def indexer_scores_backward(call: IndexerScoresBackwardCall, device: Device) -> None:
    call.out_keys.zero_()
    for run in _runs(device, call.q, call.keys, call.indices, None, 1, call.deterministic):
        given = (vectors(run.q), strided(call.weights[run.rows]), strided(call.grad_scores[run.rows]))
        run.launch(kernels.indexer_kernel, None, (*given, vectors(run.scratch[0]), strided(call.out_weights[run.rows])))
        run.spread(call.out, call.out_keys, call.deterministic)
        del run
