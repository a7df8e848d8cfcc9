// shard_candidates: packs one rank's picks for the all-gather, as global positions and then score bits.
//
// A row of k positions or fewer must keep them all, so its scores become 0: the merge would drop NaN and -inf.
// A warp takes a tile of one row. Latency bounds it.
#include "include/batch.cuh"
#include "portable/row_tiles.cuh"
#include "portable/shard.cuh"

struct Params {
  BatchView batch;
  const int* positions;
  const int* score_bits;
  int* out;
  int k;
  ShardView shard;
};

extern "C" __global__ void shard_candidates(const __grid_constant__ Params params) {
  const RowTile tile = tile_of_warp(params.k);
  const i64 start = tile.row * params.k, half = static_cast<i64>(params.batch.num_rows) * params.k;
  wait_for_inputs();
  allow_next_kernel();
  if (tile.row >= params.batch.num_rows) return;

  int positions[PER_LANE], score_bits[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const i64 index = start + min(tile.column(i), params.k - 1);
    positions[i] = params.positions[index];
    score_bits[i] = params.score_bits[index];
  }
  const bool is_short = view_row(params.batch, tile.row).length <= params.k;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (tile.column(i) >= params.k) break;
    params.out[start + tile.column(i)] = params.shard.to_global(positions[i]);
    params.out[half + start + tile.column(i)] = is_short ? 0 : score_bits[i];
  }
}
