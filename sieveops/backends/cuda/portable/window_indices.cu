// window_indices: each row's last `window` positions, ascending, then -1.
//
// A warp takes a tile of one row. A decode step costs one round trip to memory.
#include "portable/row_tiles.cuh"

struct Params {
  const int* lengths;
  int* out;
  i64 out_stride;
  i64 num_rows;
  int window;
};

extern "C" __global__ void window_indices(const __grid_constant__ Params params) {
  const RowTile tile = tile_of_warp(params.window);
  wait_for_inputs();
  allow_next_kernel();
  if (tile.row >= params.num_rows) return;

  const int length = max(params.lengths[tile.row], 0), count = min(length, params.window);
  int* out = params.out + tile.row * params.out_stride;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const u32 column = tile.column(i);
    if (column < params.window) out[column] = column < count ? length - count + static_cast<int>(column) : -1;
  }
}
