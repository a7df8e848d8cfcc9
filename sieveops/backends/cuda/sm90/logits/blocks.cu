// Logits at the positions of each row's listed blocks. No two rows are known to share a key, so reading the keys is the
// bound. A logit has the same bits as in the other two kernels.
//
// A warpgroup takes an equal split of one row's columns. Finding a key takes three dependent loads, so each iteration
// reads the list for one tile, the table for the tile before, the keys for the one before that, and scores a fourth.
//
//   barrier            who arrives                                    who waits
//   copy group         a warp's copies of its next keys               that warp
//   `sync_copies`      every thread, with its part of the queries     every thread, before wgmma reads them
//   1                  every thread, with a vote on ue8m0 scales      every thread, for each tile
#include "portable/candidates.cuh"
#include "sm90/logits/scattered_keys.cuh"
#include "sm90/logits/single_row.cuh"

struct BlockParams {
  Params scoring;  // whose fields for grouping rows are not used
  BlockList list;
  int splits;  // of a row
};

struct Shared {
  Stage stages[WARPS];
  LaneRecord records[4 * PASSES];
  alignas(1024) u8 q[PASSES][PASS_BYTES];
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    block_logits(const __grid_constant__ BlockParams given) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES && WARPGROUPS == 1 && PASSES == 1, "the launcher has another shape");
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Params& params = given.scoring;
  const BlockList& list = given.list;
  const int warp = warp_index(), row = blockIdx.x / given.splits;
  const i64 tiles = ceil_div<u32>(list.width, THREADS), split = blockIdx.x % given.splits;
  const int first = tiles * split / given.splits, end = tiles * (split + 1) / given.splits;
  // This lane's column in a tile. Past the split it lies outside the logits.
  const auto column_in = [&](int tile) { return tile < end ? static_cast<u32>(tile) * THREADS + threadIdx.x : ~0u; };
  if (threadIdx.x < 4) shared.records[threadIdx.x].length = threadIdx.x < ROW_LANES ? list.width : 0;
  wait_for_inputs();
  allow_next_kernel();

  int listed = list.block_at(row, column_in(first));
  copy_group(params, row, 1, shared.q, shared.records);
  const RowView view = view_row(params.batch, row);
  Location location = {-1, 0};
  u32 seen = 0;
#pragma unroll 1
  for (int tile = first - 2; tile < end; ++tile) {
    const WarpTile scored = {row, 1, tile * THREADS + warp * WARP_KEYS, seen};
    KeyFragments keys;
    if (tile >= first) {
      copy::wait<0>();
      __syncwarp();
      read_keys(keys, shared.stages[warp]);
      __syncwarp();
    }
    seen = copy_scattered_keys(params, location, shared.stages[warp]);
    location = look_up(params.batch, view, list.position_in(listed, column_in(tile + 2)));
    listed = list.block_at(row, column_in(tile + 3));
    if (tile == first - 1) sync_copies();
    if (tile >= first) score_group(params, scored, keys, shared.q, shared.records);
  }
}
