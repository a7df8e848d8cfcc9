"""`merge_partials`."""

from sieveops._checks import FLOATS
from sieveops.backends.cuda._launch import address
from sieveops.backends.cuda.portable._kernel import CHUNK, TYPES, PortableOp, launch_threads, portable_spec
from sieveops.dispatch import MergePartialsCall

# By dtype and the parts whose loads a thread has in flight. More of them cost registers, and so resident threads.
# One at a time is the form for rows that are not whole aligned chunks.
_SPECS = {
    (dtype, at_once): portable_spec(
        "merge_partials", "5P8q3i", TYPE=TYPES[dtype], PARTS_AT_ONCE=at_once, ALIGNED=int(at_once > 1)
    )
    for dtype in FLOATS
    for at_once in (1, 2, 4, 8)
}


def _merge_partials(call: MergePartialsCall) -> None:
    outs, lses, out = call.outs, call.lses, call.out
    parts, rows, heads, dim = outs.shape
    size, start = outs.itemsize, outs.data_ptr()
    part_stride, row_stride, head_stride, _ = outs.stride()
    out_row_stride, out_head_stride, _ = out.stride()
    is_aligned = dim % CHUNK == 0 and (start | (part_stride | row_stride | head_stride) * size) % 16 == 0
    at_once = 1 if not is_aligned else 2 if parts <= 2 else 4 if parts <= 4 else 8
    launch_threads(
        _SPECS[outs.dtype, at_once],
        out,
        rows * heads * -(-dim // CHUNK),
        *(start, lses.data_ptr(), address(call.sink), out.data_ptr(), call.out_lse.data_ptr()),
        *(part_stride * size, row_stride * size, head_stride * size, out_row_stride * size, out_head_stride * size),
        *(lses.stride(0), lses.stride(1), rows * heads, parts, heads, dim),
    )


MERGE_PARTIALS = PortableOp(_merge_partials, tuple(_SPECS.values()))
