"""`merge_partials` and `merge_topk`."""

from typing import NamedTuple

from sieveops._data.checks import FLOATS
from sieveops.backends.cuda.codec import CHUNK, constant
from sieveops.backends.cuda.launch import address, load, multiprocessors
from sieveops.backends.cuda.params import I32, I64, POINTER, U32, Struct
from sieveops.backends.cuda.portable.kernel import PortableOp, launch_threads, portable_spec
from sieveops.dispatch import Combination, MergePartialsCall, MergeTopkCall

_PARTIALS_PARAMS = Struct(
    "Params",
    outs=POINTER,
    lses=POINTER,
    sink=POINTER,
    out=POINTER,
    out_lse=POINTER,
    part_stride=I64,
    row_stride=I64,
    head_stride=I64,
    out_row_stride=I64,
    out_head_stride=I64,
    lse_part_stride=I64,
    lse_row_stride=I64,
    num_vectors=I64,
    parts=I32,
    heads=I32,
    dim=I32,
)
_TOPK_PARAMS = Struct(
    "Params",
    positions=POINTER,
    scores=POINTER,
    out=POINTER,
    out_scores=POINTER,
    part_stride=I64,
    row_stride=I64,
    score_part_stride=I64,
    score_row_stride=I64,
    out_stride=I64,
    out_scores_stride=I64,
    count=U32,
    kept=U32,
    width=U32,
    width_multiplier=U32,
    width_shift=U32,
    k=U32,
    in_quads=I32,
)

# By dtype and the parts whose loads a thread has in flight. More of them cost registers, and so resident threads.
# One at a time is the form for rows that are not whole aligned chunks.
_PARTIALS = {
    (dtype, at_once): portable_spec(
        "merge_partials", _PARTIALS_PARAMS, TYPE=constant(dtype), PARTS_AT_ONCE=at_once, ALIGNED=int(at_once > 1)
    )
    for dtype in FLOATS
    for at_once in (1, 2, 4, 8)
}


class _TopkBlock(NamedTuple):
    threads: int
    storage_bytes: int
    most_kept_keys: int  # what the rest of its shared memory holds


_WHOLE_SM = _TopkBlock(1024, 49 << 10, 44 << 10)
_HALF_SM = _TopkBlock(512, 25 << 10, 21 << 10)  # two on an SM hide each other's waits
_TOPK = {
    block: portable_spec("merge_topk", _TOPK_PARAMS, THREADS=block.threads, STORAGE_BYTES=block.storage_bytes)
    for block in (_WHOLE_SM, _HALF_SM)
}


def _merge_partials(call: MergePartialsCall) -> None:
    outs, lses, out = call.outs, call.lses, call.out
    parts, rows, heads, dim = outs.shape
    size, start = outs.itemsize, outs.data_ptr()
    part_stride, row_stride, head_stride, _ = outs.stride()
    out_row_stride, out_head_stride, _ = out.stride()
    is_aligned = dim % CHUNK == 0 and (start | (part_stride | row_stride | head_stride) * size) % 16 == 0
    at_once = 1 if not is_aligned else 2 if parts <= 2 else 4 if parts <= 4 else 8
    params = _PARTIALS_PARAMS.fill(
        outs=start,
        lses=lses.data_ptr(),
        sink=address(call.sink),
        out=out.data_ptr(),
        out_lse=call.out_lse.data_ptr(),
        part_stride=part_stride * size,
        row_stride=row_stride * size,
        head_stride=head_stride * size,
        out_row_stride=out_row_stride * size,
        out_head_stride=out_head_stride * size,
        lse_part_stride=lses.stride(0),
        lse_row_stride=lses.stride(1),
        num_vectors=rows * heads,
        parts=parts,
        heads=heads,
        dim=dim,
    )
    launch_threads(_PARTIALS[outs.dtype, at_once], out, rows * heads * -(-dim // CHUNK), params)


def _topk_objections(combination: Combination) -> list[str]:
    candidates = combination.parts * combination.dim
    return [f"needs fewer than 2^31 candidates a row, got {candidates}"] if candidates >= 2**31 else []


def _merge_topk(call: MergeTopkCall) -> None:
    positions, scores, out, out_scores = call.positions, call.scores, call.out, call.out_scores
    parts, rows, width = positions.shape
    device = positions.get_device()
    fits_half = parts * width <= _HALF_SM.most_kept_keys and call.k <= 4 * _HALF_SM.threads
    block = _HALF_SM if fits_half and rows > multiprocessors(device) else _WHOLE_SM
    kept, shift = min(-(-parts * width // 4) * 4, block.most_kept_keys), 31 + (width - 1).bit_length()
    (part_stride, row_stride, _), (score_part_stride, score_row_stride, _) = positions.stride(), scores.stride()
    strides = width | part_stride | row_stride | score_part_stride | score_row_stride
    params = _TOPK_PARAMS.fill(
        positions=positions.data_ptr(),
        scores=scores.data_ptr(),
        out=out.data_ptr(),
        out_scores=out_scores.data_ptr(),
        part_stride=part_stride,
        row_stride=row_stride,
        score_part_stride=score_part_stride,
        score_row_stride=score_row_stride,
        out_stride=out.stride(0),
        out_scores_stride=out_scores.stride(0),
        count=parts * width,
        kept=kept,
        width=width,
        width_multiplier=-(-(1 << shift) // width) if width else 0,
        width_shift=shift,
        k=call.k,
        in_quads=(positions.data_ptr() | scores.data_ptr() | 4 * strides) % 16 == 0,
    )
    load(_TOPK[block], device).launch((rows, 1, 1), block.threads, block.storage_bytes + 4 * kept, params)


MERGE_PARTIALS = PortableOp(_merge_partials, tuple(_PARTIALS.values()), features=("sink",))
MERGE_TOPK = PortableOp(_merge_topk, tuple(_TOPK.values()), _topk_objections)
