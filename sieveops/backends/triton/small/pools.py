"""`pool` and `expand_blocks`."""

import triton
import triton.language as tl

from sieveops.backends.triton.lib.language import MINUS_INFINITY, ceil_div, only_if, span, store_float, widen
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import Strided, row_of, strided
from sieveops.dispatch import ExpandBlocksCall, PoolCall

_CHANNELS = tl.constexpr(128)
_FEW_ITEMS, _MANY_ITEMS = 4, 32  # of a group, in one step
_BLOCKS, _OFFSETS = tl.constexpr(512), tl.constexpr(4)


def pool(call: PoolCall, device: Device) -> None:
    (tokens, dim), (groups, width) = call.values.shape, call.indices.shape
    gates, bias = (call.values if each is None else each for each in (call.gates, call.bias))
    given = (int(call.gates is not None), int(call.bias is not None))
    arguments = (*map(strided, (call.values, gates, bias, call.indices, call.out)), *given, tokens, width, dim)
    items = _FEW_ITEMS if width <= 2 * _FEW_ITEMS else _MANY_ITEMS
    device.run(Launch(_pool_kernel, (groups * triton.cdiv(dim, _CHANNELS.value),), arguments, (items,)))


def expand_blocks(call: ExpandBlocksCall, device: Device) -> None:
    rows, count = call.blocks.shape
    arguments = (strided(call.blocks), count, call.block_size, call.lengths, int(call.tail))
    device.run(Launch(_expand_kernel, (rows,), (*arguments, strided(call.out), call.out.shape[1])))


@triton.jit
def _load_items(tensor: Strided, rows: tl.tensor, channels: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(row_of(tensor, rows)[:, None] + channels[None, :], mask, other=0))


@triton.jit
def _pool_kernel(
    values: Strided,
    gates: Strided,
    bias: Strided,
    indices: Strided,
    out: Strided,
    has_gates: tl.tensor,
    has_bias: tl.tensor,
    num_tokens: tl.tensor,
    width: tl.tensor,
    dim: tl.tensor,
    ITEMS: tl.constexpr,
) -> None:
    """A program keeps a running softmax for some channels of one group."""
    parts = ceil_div(dim, _CHANNELS)
    group, channels = tl.program_id(0) // parts, tl.program_id(0) % parts * _CHANNELS + tl.arange(0, _CHANNELS)
    peak = tl.full((_CHANNELS,), MINUS_INFINITY, tl.float32)
    total, weighted = tl.zeros_like(peak), tl.zeros_like(peak)
    for step in span(0, ceil_div(width, ITEMS)):
        items = step * ITEMS + tl.arange(0, ITEMS)
        tokens = tl.load(row_of(indices, group) + items, items < width, other=-1)
        present = ((tokens >= 0) & (tokens < num_tokens))[:, None] & (channels < dim)[None, :]
        logits = _load_items(gates, tokens, channels, only_if(has_gates != 0, present))
        logits += _load_items(bias, items, channels, only_if(has_bias != 0, present))
        logits = tl.where(present, logits, MINUS_INFINITY)
        terms = tl.where(logits == MINUS_INFINITY, 0.0, _load_items(values, tokens, channels, present))
        raised = tl.maximum(peak, tl.max(logits, 0))
        shift = tl.where(raised == MINUS_INFINITY, 0.0, raised)
        decay, shares = tl.exp(peak - shift), tl.exp(logits - shift[None, :])
        peak, total, weighted = raised, total * decay + tl.sum(shares, 0), weighted * decay + tl.sum(shares * terms, 0)
    store_float(row_of(out, group) + channels, tl.div_rn(weighted, tl.where(total == 0, 1.0, total)), channels < dim)


@triton.jit
def _expand_kernel(
    listed: Strided,
    count: tl.tensor,
    block_size: tl.tensor,
    lengths: tl.tensor,
    tail: tl.tensor,
    out: Strided,
    width: tl.tensor,
) -> None:
    row = tl.program_id(0)
    length, positions = tl.maximum(tl.load(lengths + row), 0), row_of(out, row)
    unfinished = length // block_size
    written, tail_size = 0, tl.where(tail != 0, length % block_size, 0)
    for step in span(0, ceil_div(count, _BLOCKS)):
        columns = step * _BLOCKS + tl.arange(0, _BLOCKS)
        block = tl.load(row_of(listed, row) + columns, columns < count, other=-1)
        sizes = tl.where((block >= 0) & (block <= unfinished), tl.minimum(length - block * block_size, block_size), 0)
        places = written + tl.cumsum(sizes, 0) - sizes
        for part in span(0, ceil_div(block_size, _OFFSETS)):
            offsets = (part * _OFFSETS + tl.arange(0, _OFFSETS))[None, :]
            tl.store(
                positions + places[:, None] + offsets, block[:, None] * block_size + offsets, offsets < sizes[:, None]
            )
        written += tl.sum(sizes)
        tail_size = tl.where(tl.max((block == unfinished).to(tl.int32)) > 0, 0, tail_size)
    for step in span(0, ceil_div(width - written, _BLOCKS)):
        rest = step * _BLOCKS + tl.arange(0, _BLOCKS)
        tl.store(
            positions + written + rest,
            tl.where(rest < tail_size, unfinished * block_size + rest, -1),
            rest < width - written,
        )
