"""Converts an int64 argument to int32 in one launch."""

import torch
from torch import Tensor

from sieveops._dispatch.prepared import Narrow
from sieveops._torch_internals import raw_gpu_empty
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import I32, I64, POINTER, Struct
from sieveops.backends.cuda.portable.kernel import THREADS, grid_of, portable_spec, tile_threads

NARROW = portable_spec(
    "narrow",
    Struct(
        "Params",
        values=POINTER,
        out=POINTER,
        part_stride=I64,
        row_stride=I64,
        column_stride=I64,
        num_rows=I64,
        rows_each=I64,
        width=I32,
    ),
)


def prepare_narrow(like: Tensor) -> Narrow:
    parts, rows_each, width = (1, 1, *like.shape)[-3:]
    part_stride, row_stride, column_stride = (0, 0, *like.stride())[-3:]
    fill = NARROW.params.partial(
        part_stride=part_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        num_rows=parts * rows_each,
        rows_each=rows_each,
        width=width,
    )
    launch, grid = load(NARROW, like.get_device()).launch, grid_of(tile_threads(parts * rows_each, width))
    shape, strides = tuple(like.shape), (rows_each * width, width, 1)[-like.ndim :]

    def narrow(values: Tensor) -> Tensor:
        out: Tensor = raw_gpu_empty(shape, strides, torch.int32)
        launch(grid, THREADS, 0, fill(values=values.data_ptr(), out=out.data_ptr()))
        return out

    return narrow
