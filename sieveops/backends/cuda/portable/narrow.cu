// narrow: int64 indices as int32. They saturate, so that one that is out of range cannot wrap into range.
//
// A warp takes a tile of one row. Latency bounds it in decode, and memory in prefill.
#include "portable/row_tiles.cuh"

struct Params {
  const i64* values;  // [parts, rows_each, width], with any strides
  int* out;           // contiguous
  i64 part_stride, row_stride, column_stride;
  i64 num_rows, rows_each;
  int width;
};

constexpr i64 LARGEST = 0x7fffffff;

extern "C" __global__ void narrow(const __grid_constant__ Params params) {
  const RowTile tile = tile_of_warp(params.width);
  const i64 part = tile.row / params.rows_each, row = tile.row - part * params.rows_each;
  wait_for_inputs();
  allow_next_kernel();
  if (tile.row >= params.num_rows) return;

  const i64* source = params.values + part * params.part_stride + row * params.row_stride;
  i64 values[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    values[i] = tile.column(i) < params.width ? source[tile.column(i) * params.column_stride] : 0;
  int* out = params.out + tile.row * params.width;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (tile.column(i) < params.width) out[tile.column(i)] = min(max(values[i], -LARGEST - 1), LARGEST);
  }
}
