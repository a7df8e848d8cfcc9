// Logits for any batch and cache layout, made for many rows a request, where the tensor cores are the bound.
//
// Each block takes an equal share of all the (row group, key tile) pairs (general_scheduler.cuh). It keeps a group's
// queries in shared memory while its warpgroups take turns at the group's tiles.
//
// Each warp is the producer and the consumer of its own stage, so only what the block shares needs a barrier.
//
//   barrier            who arrives                                    who waits
//   copy group         a warp's copies of its next keys               that warp
//   block, scheduling  every thread, with its costs; the first tile   every thread
//   block, new queries every thread, done with the old ones           every thread, before it copies the new
//   `sync_copies`      every thread, with its part of the queries     every thread, before wgmma reads them
//   1 + warpgroup      its threads, with a vote on ue8m0 scales       its threads, for each tile
#include "sm90/logits/lookup.cuh"
#include "sm90/logits/score.cuh"

struct Shared {
  Stage stages[WARPS];
  WarpTile tiles[WARPS];  // for the keys in each stage
  int requests[WARPS];
  LaneRecord records[4 * PASSES];
  SchedulerScratch scratch;
  alignas(1024) u8 q[PASSES][PASS_BYTES];  // a launch leaves off the passes that its rows cannot fill
};

INLINE int scored_keys(const Params&, int length) { return length; }

INLINE void score_tiles(const Params& params, Shared& shared, int warp) {
  Scheduler scheduler = make_scheduler(params, shared.scratch);
  if (__all_sync(FULL_WARP, scheduler.budget == 0)) return;

  // Each iteration looks up one tile, copies the one before and scores the one before that. The first two only fill
  // this pipeline; sharing the loop keeps the code small, which a short launch must fetch from memory.
  Lookup next = {};
  int staged_row = -1;
#pragma unroll 1
  for (int iteration = -2;; iteration = min(iteration + 1, 0)) {
    WarpTile tile = {next.row, next.rows, -1};
    int request = next.request;
    if (iteration == 0) {
      copy::wait<0>();
      __syncwarp();
      tile = shared.tiles[warp], request = shared.requests[warp];
    }
    // Branches that the compiler knows to be uniform let it keep wgmma's descriptors in uniform registers.
    tile.row = __shfl_sync(FULL_WARP, tile.row, 0), tile.position = __shfl_sync(FULL_WARP, tile.position, 0);
    if (iteration > -2 && tile.row < 0) return;
    if (iteration > -2 && tile.row != staged_row) {
      __syncthreads();
      copy_queries(params, tile.row, tile.rows, shared.q, shared.records);
      note_lengths(params.batch, request, tile.row, tile.rows, shared.records);
      staged_row = tile.row;
      if (iteration == 0) sync_copies();
    }
    KeyFragments keys;
    if (tile.position >= 0) read_keys(keys, shared.stages[warp]);
    __syncwarp();
    if (iteration > -2) copy_keys(params, next, shared, warp);
    next = look_up_next(params, scheduler, shared.scratch, warp, AllKeys());
    if (iteration == -1) sync_copies();
    if (tile.position >= 0) score_tile(params, tile, keys, shared.q, shared.records);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    indexer_logits(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) == SHARED_BYTES, "the launcher allots another size");
  const int warp = warp_index();
  wait_for_inputs();
  allow_next_kernel();  // no sooner: the top-k kernel reads the lengths before its own wait
  if (params.num_groups) score_tiles(params, *reinterpret_cast<Shared*>(memory), warp);
  if (params.clean_width) clean_rows(params, warp);
}
