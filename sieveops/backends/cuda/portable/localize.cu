// localize: keeps the positions that one rank owns, as local positions in their order, then -1.
//
// A block takes one row, 2048 columns at a time. Ballots place a position within its warp, and the warps' totals meet
// in shared memory. A decode step costs one round trip to memory and one barrier.
#include "include/block.cuh"
#include "portable/row_tiles.cuh"
#include "portable/shard.cuh"

constexpr int WARPS = THREADS / 32;

struct Params {
  const int* positions;
  int* out;  // contiguous
  int* counts;
  i64 positions_stride;
  int width;
  ShardView shard;
};

extern "C" __global__ __launch_bounds__(THREADS) void localize(const __grid_constant__ Params params) {
  __shared__ u32 totals[2][WARPS];  // passes alternate, so that one barrier a pass is enough
  const int warp = warp_index(), lane = lane_index();
  const u32 width = params.width;
  const int* positions = params.positions + blockIdx.x * params.positions_stride;
  int* out = params.out + blockIdx.x * static_cast<i64>(width);
  wait_for_inputs();
  allow_next_kernel();

  int count = 0;
  for (u32 start = 0, side = 0; start < width; start += WARPS * TILE_COLUMNS, side ^= 1) {
    const RowTile tile = {blockIdx.x, start + warp * TILE_COLUMNS + lane};
    int local[PER_LANE], place[PER_LANE], warp_total = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) local[i] = tile.column(i) < width ? positions[tile.column(i)] : -1;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      local[i] = params.shard.to_local(local[i]);
      const u32 owned = __ballot_sync(FULL_WARP, local[i] >= 0);
      place[i] = warp_total + __popc(owned & ((1u << lane) - 1));
      warp_total += __popc(owned);
    }
    const block::Sums<u32> sums = block::sum_over_warps(totals[side], warp_total);
    const int before = count + sums.before;
    count += sums.total;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (local[i] >= 0) out[before + place[i]] = local[i];
    }
  }
  for (u32 column = count + threadIdx.x; column < width; column += THREADS) out[column] = -1;
  if (threadIdx.x == 0) params.counts[blockIdx.x] = count;
}
