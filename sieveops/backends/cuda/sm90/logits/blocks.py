"""`block_logits` on Hopper's fp8 tensor cores."""

from collections.abc import Callable, Iterator
from functools import cache

import torch

from sieveops._data.elements import Elements
from sieveops._ops.block_logits import BlockLogitsCall
from sieveops.backends.cuda.batch_view import batch_view, with_tensors_of
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import I32, Struct
from sieveops.backends.cuda.partition import Partition, prepared_by_partition
from sieveops.backends.cuda.portable.picks import BLOCK_LIST, block_list
from sieveops.backends.cuda.sm90 import logits
from sieveops.backends.cuda.sm90.logits import shapes

features = ()
objections = logits.objections

_PARAMS = Struct("BlockParams", scoring=shapes.PARAMS, list=BLOCK_LIST, splits=I32)
_SHAPE = shapes.Shape("blocks.cu", warpgroups=1, passes=1, blocks_per_sm=4, bytes_before_queries=17 << 10)
_WAVES = 4  # of blocks, once rows are too many to fill one evenly


def _blocks_per_sm(form: shapes.KeyForm) -> int:
    """Group scales need more than the 128 registers that four blocks leave a thread."""
    return _SHAPE.blocks_per_sm - (form.scale_element == Elements.UE8M0)


@cache
def _spec(padded_heads: int, form: shapes.KeyForm) -> KernelSpec:
    shape = _SHAPE._replace(blocks_per_sm=_blocks_per_sm(form))
    return shape.spec(padded_heads, torch.float32, form)._replace(name="block_logits", params=_PARAMS)


def variants() -> Iterator[KernelSpec]:
    return (_spec(heads, form) for form in shapes.KEY_FORMS for heads in shapes.PADDED_HEADS)


@prepared_by_partition
def run(call: BlockLogitsCall, partition: Partition) -> Callable[[BlockLogitsCall], None]:
    (rows, heads, _), width = call.q.shape, call.out.shape[1]
    form = shapes.key_form(call.cache.layout, call.cache._alignment)
    assert form is not None
    kernel = load(_spec(next(each for each in shapes.PADDED_HEADS if each >= heads), form), call.out.get_device())
    resident = _blocks_per_sm(form) * partition.sms
    splits = resident // rows if _WAVES * rows <= resident else -(-_WAVES * resident // rows)
    splits = min(splits, -(-width // _SHAPE.threads))
    view, shared_bytes = batch_view(call.batch, call.cache, rows), _SHAPE.shared_bytes(1)
    fill = logits.prepare_params(call, call.out, shapes.Groups(1))

    def launch(call: BlockLogitsCall) -> None:
        q = logits.aligned_queries(call.q)
        scoring = fill(call, q, with_tensors_of(call.batch, view), call.out)
        params = _PARAMS.fill(scoring=scoring, list=block_list(call.blocks, call.block_size, width), splits=splits)
        kernel.launch((rows * splits, 1, 1), _SHAPE.threads, shared_bytes, params)

    return launch
