// shard_lengths: how many of the positions that each row sees lie on one rank.
//
// A warp takes one row, because it searches ragged bounds together. Latency bounds it.
#include "include/batch.cuh"
#include "portable/row_tiles.cuh"
#include "portable/shard.cuh"

struct Params {
  BatchView batch;
  int* out;
  ShardView shard;
};

extern "C" __global__ void shard_lengths(const __grid_constant__ Params params) {
  const i64 row = tile_of_warp(1).row;
  wait_for_inputs();
  allow_next_kernel();
  if (row >= params.batch.num_rows) return;

  const int length = view_row(params.batch, row).length;
  if (lane_index() == 0) params.out[row] = params.shard.local_length(length);
}
