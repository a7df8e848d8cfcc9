// Scores keys as general.cu does, and keeps only what the picks need. A call launches it twice: on a sample of the
// long rows' keys, and then, once gates.cu has set their gates, on all keys of all rows.
//
// The loop over passes only leaves each warp's logits in its sheet (sheet.cuh). They are sifted once a tile, with a
// lane to a row (sift.cuh), so the gate costs no instruction in that loop and a row takes one atomic for many keys.
//
//   barrier            who arrives                                    who waits
//   copy group         a warp's copies of its next keys               that warp
//   block, scheduling  every thread, with its costs; the first tile   every thread
//   block, new queries every thread, done with the old queries, rules every thread, before it writes the new
//   `sync_copies`      every thread, with its queries; warp 0's rules every thread, before it reads either
//   1 + warpgroup      its threads, with a vote on ue8m0 scales       its threads, for each tile
#include "sm90/logits/lookup.cuh"
#include "sm90/shortlist/sift.cuh"

struct ScanParams {
  Params scoring;  // `out` has the slots
  Shortlists lists;
  int stride;        // the keys that a sampled one stands for; 0 to score them all
  int has_key_runs;  // whether a warp's 32 keys, if all are seen, lie end to end
};

struct Shared {
  Stage stages[WARPS];
  Sheet sheets[WARPS];
  WarpTile tiles[WARPS];  // for the keys in each stage
  int requests[WARPS];
  LaneRecord records[4 * PASSES];
  GroupRules rules;
  SchedulerScratch scratch;
  alignas(1024) u8 q[PASSES][PASS_BYTES];
};

// The scheduler is given `ScanParams::scoring`.
INLINE int scored_keys(const Params& scoring, int length) {
  const u32 stride = reinterpret_cast<const ScanParams&>(scoring).stride;
  return stride ? length / stride : length;
}

// A sample that would not fit its slot is thinned.
INLINE u32 thinned_stride(const ScanParams& params, u32 samples) {
  u32 stride = params.stride;
#pragma unroll 1
  for (; samples > params.lists.width; samples /= 2) stride *= 2;
  return stride;
}

// A sample has one key from each whole stretch of `stride`. Where it lies there is as good as random, so that no
// order or period in the scores misleads the gate. Conformance has the same hash, to do so.
struct ScannedKeys {
  const ScanParams& params;

  INLINE int position(const Segment& segment, u32 key) const {
    if (!params.stride) return key;
    const u32 stride = thinned_stride(params, warp::uniform(segment.length));
    u32 hash = (key + 1) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return min(static_cast<u64>(key) * stride + __umulhi(hash, stride), 0x7fffffffull);
  }
  INLINE int end(const Segment& segment) const { return segment.length * max(params.stride, 1); }
};

// Keys that lie end to end take a quarter of the instructions that scattered ones do.
INLINE void copy_next_keys(const ScanParams& params, const Lookup& next, Shared& shared, int warp) {
  const Params& scoring = params.scoring;
  const u32 page = next.location.page, offset = next.location.offset, lane = lane_index();
  if (!params.has_key_runs || __any_sync(FULL_WARP, page >= scoring.batch.num_pages))
    return copy_keys(scoring, next, shared, warp);
  const Stage& stage = shared.stages[warp];
  const u8* const own_key = scoring.keys + page * scoring.key_page_stride + static_cast<u64>(offset) * KEY_BYTES;
  const u8* const source = own_key - lane * (KEY_BYTES - 16);
  const u32 first = first_chunk(stage);
#pragma unroll
  for (int i = 0; i < LANE_CHUNKS; ++i) copy::async(later_chunk(first, i), source + i * 32 * 16);
  const u8* const scale = scoring.scales + page * scoring.scale_page_stride + offset * scoring.scale_stride;
  copy::async_cached<4>(&stage.scales[lane], scale, true);
  copy::commit();
  if (lane == 0)
    shared.tiles[warp] = {next.row, next.rows, next.position, FULL_WARP}, shared.requests[warp] = next.request;
}

// One warp's work, with a lane for each row.
INLINE void write_rules(const ScanParams& params, int request, const WarpTile& tile, GroupRules& rules) {
  const BatchView& batch = params.scoring.batch;
  const Shortlists& lists = params.lists;
  const int lane = lane_index(), row = tile.row + lane, first_row = tile.row - params.scoring.first_row;
  const bool is_row = lane < tile.rows;
  const int length = is_row ? length_of_row(batch, request, rows_of_request(batch, request), row) : 0;
  const int kept_from = is_row ? lists.kept_from(row, length) : 0;
  const bool is_long = lists.is_long(length), is_gated = is_long && !params.stride;
  int copied_end = is_long || length <= params.scoring.skipped_length ? 0 : length;
  if (params.stride) {
    const u32 stride = thinned_stride(params, scored_keys(params.scoring, __reduce_max_sync(FULL_WARP, length)));
    if (is_long) copied_end = length / stride, lists.strides[first_row + lane] = stride;
  }
  rules.gates[lane] = is_gated ? lists.gate_of(first_row + lane) : Gate{infinity(), infinity()};
  rules.lengths[lane] = length, rules.kept_from[lane] = kept_from, rules.copied_ends[lane] = copied_end;
  const GroupRules::Whole whole = {
      first_row, __reduce_min_sync(FULL_WARP, is_row && !params.stride ? kept_from : 0x7fffffff),
      __reduce_max_sync(FULL_WARP, copied_end), __reduce_max_sync(FULL_WARP, is_gated ? length : 0)};
  if (lane == 0) rules.whole = whole;
}

INLINE void scan_tiles(const ScanParams& params, Shared& shared, int warp) {
  const Params& scoring = params.scoring;
  Scheduler scheduler = make_scheduler(scoring, shared.scratch);
  if (__all_sync(FULL_WARP, scheduler.budget == 0)) return;

  // general.cu's pipeline, with one more step: a tile's candidates are appended in the next iteration, by when their
  // places have come back.
  Lookup next = {};
  Claim claim = {};
  int staged_row = -1;
#pragma unroll 1
  for (int iteration = -2;; iteration = min(iteration + 1, 0)) {
    copy::wait<0>();
    __syncwarp();
    WarpTile tile = iteration == 0 ? shared.tiles[warp] : WarpTile{next.row, next.rows, -1};
    tile.row = __shfl_sync(FULL_WARP, tile.row, 0), tile.position = __shfl_sync(FULL_WARP, tile.position, 0);
    const bool is_over = iteration > -2 && tile.row < 0;
    KeyFragments keys;
    keys.group_scales = 0, keys.quad_scale = 0;  // or else they would keep their registers through the passes
    if (!is_over) {
      if (iteration > -2 && tile.row != staged_row) {
        __syncthreads();
        copy_queries(scoring, tile.row, tile.rows, shared.q, shared.records);
        if (warp == 0) write_rules(params, iteration == 0 ? shared.requests[0] : next.request, tile, shared.rules);
        staged_row = tile.row;
        if (iteration == 0) sync_copies();
      }
      if (tile.position >= 0) read_keys_and_own_scale(keys, shared.stages[warp]);
      __syncwarp();
      if (iteration > -2) copy_next_keys(params, next, shared, warp);
      next = look_up_next(scoring, scheduler, shared.scratch, warp, ScannedKeys{params});
      if (iteration == -1) sync_copies();
    }
    append(scoring, params.lists, claim);
    if (is_over) return;
    claim = {};
    if (tile.position >= 0) {
      __syncwarp();
      fill_sheet(shared.sheets[warp], tile, keys, shared.q, shared.records);
      claim = sift(scoring, shared.sheets[warp], shared.rules, params.lists, tile);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    scan_keys(const __grid_constant__ ScanParams params) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher allots less than Shared");
  // Otherwise every tile would work these out again, several times.
  const int warp = warp::uniform(threadIdx.x / 32);
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(warp::uniform(shared_address(memory))));
  wait_for_inputs();
  allow_next_kernel();  // no sooner: finish.cu reads the lengths before its own wait
  if (params.scoring.num_groups) scan_tiles(params, shared, warp);
}
