// Logits for any batch and cache layout, made for many rows a request, where the tensor cores are the bound.
//
// Each block takes an equal share of all the (row group, key tile) pairs (plan.cuh). It keeps a group's queries in
// shared memory while its warpgroups take turns at the group's tiles.
#include "sm90/logits/plan.cuh"
#include "sm90/logits/score.cuh"

struct Shared {
  Stage stages[WARPS];
  Step steps[WARPS];  // for the keys in each stage
  int requests[WARPS];
  LaneRecord records[4 * PASSES];
  PlanScratch plan;
  alignas(1024) u8 q[PASSES][PASS_BYTES];  // a launch leaves off the passes that its rows cannot fill
};

// A step whose page number is on its way from the table. Each lane holds one key's place.
struct Lookup {
  int request;
  int row;  // negative after the last step
  int rows;
  int position;       // negative if the warpgroup has no tile this time
  Location location;  // its page is not yet checked against the cache
};

INLINE Lookup look_up_next(const Params& params, Cursor& cursor, const PlanScratch& plan, int warp) {
  const BatchView& batch = params.batch;
  if (!cursor.settle(params, plan)) return {0, -1, 0, -1, {-1, 0}};
  const Segment& segment = cursor.segment;
  const int tile = cursor.tile + warp / 4;
  cursor.tile += WARPGROUPS;
  Lookup lookup = {segment.request, segment.row, segment.rows, -1, {-1, 0}};
  if (tile >= cursor.end_tile) return lookup;
  lookup.position = tile * TILE_KEYS + warp % 4 * WARP_KEYS;
  const int position = lookup.position + lane_index();
  if (!batch.table) {
    lookup.location = locate(batch, {segment.request, segment.length, segment.start, nullptr}, position);
  } else if (position < segment.length) {
    const Location logical = split_by_page(batch, position);
    lookup.location = {batch.table[segment.request * batch.table_stride + logical.page], logical.offset};
  }
  return lookup;
}

INLINE void copy_keys(const Params& params, const Lookup& lookup, Shared& shared, int warp) {
  const int lane = lane_index(), chunk = lane % 8;
  const Location at = lookup.location;
  const bool is_seen = static_cast<u32>(at.page) < static_cast<u32>(params.batch.num_pages);
  const u32 seen = __ballot_sync(FULL_WARP, is_seen);
  if (lane == 0) {
    shared.steps[warp] = {lookup.row, lookup.rows, lookup.position, seen};
    shared.requests[warp] = lookup.request;
  }
  if (seen) {
    const i64 page = is_seen ? at.page : 0, key_offset = page * params.key_page_stride + at.offset * params.key_stride;
    const u32 wanted = chunk * 16 < params.dim ? seen >> lane / 8 : 0;
    const u32 first = first_chunk(shared.stages[warp]);
#pragma unroll
    for (int i = 0; i < LANE_CHUNKS; ++i) {
      const u8* const key = params.keys + __shfl_sync(FULL_WARP, key_offset, 4 * i + lane / 8);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(later_chunk(first, i)), "l"(key + chunk * 16),
                   "r"((wanted >> 4 * i & 1) * 16)
                   : "memory");
    }
    const u8* const scale = params.scales + page * params.scale_page_stride + at.offset * params.scale_stride;
    copy_cached<4>(&shared.stages[warp].scales[lane], scale, is_seen);
  }
  commit_copies();
}

INLINE void score_share(const Params& params, Shared& shared, int warp) {
  Cursor cursor = plan_share(params, shared.plan);
  if (__all_sync(FULL_WARP, cursor.budget == 0)) return;

  // Each turn looks up one tile, copies the one before and scores the one before that. The first two only fill this
  // pipeline; sharing the loop keeps the code small, which a short launch must fetch from memory.
  Lookup next = {};
  int staged_row = -1;
#pragma unroll 1
  for (int turn = -2;; turn = min(turn + 1, 0)) {
    Step step = {next.row, next.rows, -1};
    int request = next.request;
    if (turn == 0) {
      wait_for_copies<0>();
      __syncwarp();
      step = shared.steps[warp], request = shared.requests[warp];
    }
    // Branches that the compiler knows to be uniform let it keep wgmma's descriptors in uniform registers.
    step.row = __shfl_sync(FULL_WARP, step.row, 0), step.position = __shfl_sync(FULL_WARP, step.position, 0);
    if (turn > -2 && step.row < 0) return;
    if (turn > -2 && step.row != staged_row) {
      __syncthreads();
      copy_queries(params, step.row, step.rows, shared.q, shared.records);
      note_lengths(params.batch, request, step.row, step.rows, shared.records);
      staged_row = step.row;
      if (turn == 0) share_copies();
    }
    Keys keys;
    if (step.position >= 0) read_keys(keys, shared.stages[warp]);
    __syncwarp();
    if (turn > -2) copy_keys(params, next, shared, warp);
    next = look_up_next(params, cursor, shared.plan, warp);
    if (turn == -1) share_copies();
    if (step.position >= 0) score_tile(params, step, keys, shared.q, shared.records);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    indexer_logits(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) == SHARED_BYTES, "the launcher allots another size");
  const int warp = warp_index();
  wait_for_inputs();
  allow_next_kernel();  // no sooner: the top-k kernel reads the lengths before its own wait
  if (params.num_groups) score_share(params, *reinterpret_cast<Shared*>(memory), warp);
  if (params.clean_width) clean_rows(params, warp);
}
