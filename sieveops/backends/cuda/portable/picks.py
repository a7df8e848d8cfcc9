"""The steps around `topk` that keep a row's ends and pick by blocks: `force_ends`, `mark_logits`, `resolve_picks`."""

import torch
from torch import Tensor

from sieveops._ops.force_ends import ForceEndsCall
from sieveops._ops.mark_logits import MarkLogitsCall
from sieveops._ops.resolve_picks import ResolvePicksCall
from sieveops.backends.cuda.batch_view import BATCH_VIEW, batch_view
from sieveops.backends.cuda.launch import address, load
from sieveops.backends.cuda.params import I32, I64, POINTER, U32, Struct, Values
from sieveops.backends.cuda.portable.kernel import PortableOp, portable_spec

_THREADS, _RESOLVE_THREADS = 256, 512
_COPIED_TILE = 8 * _THREADS
_MOST_BLOCKS = 1024  # that share a few long rows: about what a large GPU holds at once
_INFINITY_BITS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}

BLOCK_LIST = Struct("BlockList", blocks=POINTER, stride=I64, block_size=I32, width=I32)
_FORCE_PARAMS = Struct(
    "Params",
    scores=POINTER,
    copy=POINTER,
    lengths=POINTER,
    starts=POINTER,
    scores_stride=I64,
    copy_stride=I64,
    width=I32,
    keep_first=I32,
    keep_last=I32,
    splits=I32,
    infinity_bits=U32,
)
_MARK_PARAMS = Struct(
    "Params",
    batch=BATCH_VIEW,
    list=BLOCK_LIST,
    logits=POINTER,
    keep_from=POINTER,
    counts=POINTER,
    scores=POINTER,
    logits_stride=I64,
    scores_stride=I64,
    keep_first=I32,
    keep_last=I32,
    splits=I32,
)
_RESOLVE_PARAMS = Struct(
    "Params",
    batch=BATCH_VIEW,
    list=BLOCK_LIST,
    logits=POINTER,
    columns=POINTER,
    out=POINTER,
    scores=POINTER,
    logits_stride=I64,
    columns_stride=I64,
    out_stride=I64,
    scores_stride=I64,
    k=I32,
)
_FORCE = {size: portable_spec("force_ends", _FORCE_PARAMS, THREADS=_THREADS, CELL=f"u{8 * size}") for size in (2, 4)}
_MARK = portable_spec("mark_logits", _MARK_PARAMS, THREADS=_THREADS)
_RESOLVE = portable_spec("resolve_picks", _RESOLVE_PARAMS, THREADS=_RESOLVE_THREADS)


def block_list(blocks: Tensor | None, block_size: int, width: int) -> Values:
    return BLOCK_LIST.fill(blocks=address(blocks), stride=_row_stride(blocks), block_size=block_size, width=width)


def _row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


def _count_splits(rows: int, width: int, tile: int) -> int:
    return max(min(_MOST_BLOCKS // rows, -(-width // tile)), 1)


def _force_ends(call: ForceEndsCall) -> None:
    scores, (rows, width) = call.scores, call.scores.shape
    splits = _count_splits(rows, width, _COPIED_TILE)
    params = _FORCE_PARAMS.fill(
        scores=scores.data_ptr(),
        copy=call.copy.data_ptr(),
        lengths=address(call.lengths),
        starts=address(call.column_starts),
        scores_stride=scores.stride(0),
        copy_stride=call.copy.stride(0),
        width=width,
        keep_first=call.keep_first,
        keep_last=call.keep_last,
        splits=splits,
        infinity_bits=_INFINITY_BITS[scores.dtype],
    )
    load(_FORCE[scores.itemsize], scores.get_device()).launch((rows * splits, 1, 1), _THREADS, 0, params)


def _mark_logits(call: MarkLogitsCall) -> None:
    logits, (rows, width) = call.logits, call.logits.shape
    splits = _count_splits(rows, width, _THREADS * call.block_size)
    params = _MARK_PARAMS.fill(
        batch=batch_view(call.batch, call.cache, rows),
        list=block_list(call.within, call.block_size, width),
        logits=logits.data_ptr(),
        keep_from=address(call.keep_from),
        counts=call.out.data_ptr(),
        scores=address(call.out_blocks),
        logits_stride=logits.stride(0),
        scores_stride=_row_stride(call.out_blocks),
        keep_first=call.keep_first,
        keep_last=call.keep_last,
        splits=splits,
    )
    load(_MARK, logits.get_device()).launch((rows * splits, 1, 1), _THREADS, 0, params)


def _resolve_picks(call: ResolvePicksCall) -> None:
    logits, columns, (rows, width) = call.logits, call.columns, call.logits.shape
    params = _RESOLVE_PARAMS.fill(
        batch=batch_view(call.batch, call.cache, rows),
        list=block_list(call.within, call.block_size, width),
        logits=logits.data_ptr(),
        columns=columns.data_ptr(),
        out=call.out.data_ptr(),
        scores=address(call.out_scores),
        logits_stride=logits.stride(0),
        columns_stride=columns.stride(0),
        out_stride=call.out.stride(0),
        scores_stride=_row_stride(call.out_scores),
        k=columns.shape[1],
    )
    load(_RESOLVE, columns.get_device()).launch((rows, 1, 1), _RESOLVE_THREADS, 0, params)


FORCE_ENDS = PortableOp(_force_ends, tuple(_FORCE.values()))
MARK_LOGITS = PortableOp(_mark_logits, (_MARK,))
RESOLVE_PICKS = PortableOp(_resolve_picks, (_RESOLVE,))
