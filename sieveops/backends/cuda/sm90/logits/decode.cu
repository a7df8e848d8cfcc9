// Logits for a few rows a request, from pages whose runs of 32 keys are contiguous. Reading the keys is the bound, and
// in a small batch the latency of getting to them.
//
// While the previous kernel still runs, a block finds its range of the tiles (decode_scheduler.cuh) and looks up their
// pages. That is a guess, as that kernel may yet change any input. Once it has finished, the block reads lengths and
// pages again alongside its first keys, and starts over if they differ.
//
// Each warp is the producer and the consumer of its own stages, so only what the block shares needs a barrier.
//
//   barrier            who arrives                                   who waits
//   copy group         a warp's copies of its next keys              that warp
//   block, scheduling  every thread, with its lengths, then its sum  every thread
//   block, new queries every thread, done with the old ones          every thread, before it copies the new
//   `sync_copies`      every thread, with its queries and its vote   every thread, before wgmma reads them
//   1 + warpgroup      its threads, with a vote on ue8m0 scales      its threads, for each tile
#include "sm90/logits/decode_scheduler.cuh"
#include "sm90/logits/single_row.cuh"

constexpr int LISTED_TILES = 32;  // are looked up at once, one by each lane
// A warp has STAGES tiles on their way, so it may need the next list while it still scores from the last.
enum : int { LIST_SLOTS = STAGES > 1 ? 2 * LISTED_TILES : LISTED_TILES };
using KeyStage = StageOf<KEY_BYTES>;

// A warp's keys in one tile; null if they lie past the length or outside the cache.
struct alignas(16) KeyRun {
  const u8 *keys, *scales;
};

struct alignas(16) Rows {
  int request, first, count;
  int position;
};

struct Shared {
  KeyStage stages[WARPS][STAGES];
  KeyRun runs[WARPS][LIST_SLOTS];
  Rows rows[WARPS][LIST_SLOTS];
  LaneRecord records[4 * PASSES];
  Scheduler scheduler;
  alignas(1024) u8 q[PASSES][PASS_BYTES];  // a launch leaves off the passes that its rows cannot fill
};

struct PageLookup {
  const int* entry;
  int page;
};

// Lists the range's tiles from its `first`, and returns what this lane read from the table.
INLINE PageLookup list_tiles(const Params& params, Shared& shared, TileRange range, u32 first, int warp) {
  const u32 index = first + lane_index();
  const TilePlace tile =
      index < range.count ? shared.scheduler.tile_at(params, range.first + index, warp) : TilePlace{};
  const u32 page = memory::load_relaxed_if(tile.entry, tile.entry), offset = tile.position & params.batch.page_size - 1;
  const u8* const keys = params.keys + page * params.key_page_stride + static_cast<u64>(offset) * KEY_BYTES;
  const u8* const scales = params.scales + page * params.scale_page_stride + offset * params.scale_stride;
  const int slot = (STAGES > 1 ? first % LIST_SLOTS : 0) + lane_index();
  shared.runs[warp][slot] = {page < params.batch.num_pages ? keys : nullptr, scales};
  shared.rows[warp][slot] = {tile.request, tile.row, tile.rows, tile.position};
  __syncwarp();
  return {tile.entry, static_cast<int>(page)};
}

INLINE void prefetch_queries(const Params& params, Rows rows) {
  // Beside group scales or FP4 keys there are no registers to hold these addresses in.
  const u32 thread = SCALE_ELEMENT == codec::UE8M0 || FP4_KEYS ? registers::fresh_thread_index() : threadIdx.x;
#pragma unroll
  for (int first = 0; first < PASSES * PASS_COLUMNS; first += THREADS) {
    const int pair = first + thread, row = rows.first + pair / HEADS, head = pair % HEADS;
    const bool wanted = pair < rows.count * HEADS && head < params.heads;
    memory::prefetch_if(params.q + row * params.q_row_stride + head * params.q_head_stride, wanted);
    memory::prefetch_if(params.weights + row * params.weights_stride + head, wanted);
  }
}

// Keys past the length are copied too, as far as the run goes; their logits are never stored. L2 evicts the keys first,
// which leaves the logits there for the top-k kernel.
INLINE void copy_keys(const Params& params, KeyRun run, const KeyStage& stage) {
  // The shuffle hides the address's uniform part. ptxas 13.0 would fold that into the copy, which together with a cache
  // policy makes an illegal instruction.
  const u32 first = __shfl_sync(FULL_WARP, first_chunk(stage), lane_index());
  if (__any_sync(FULL_WARP, run.keys != nullptr)) {
    const u8* const source = run.keys + lane_index() * 16;
#pragma unroll
    for (int i = 0; i < LANE_CHUNKS; ++i) copy::async_evict_first(later_chunk(first, i), source + i * 4 * ROW_BYTES);
    copy::async_cached<4>(&stage.scales[lane_index()], run.scales + lane_index() * params.scale_stride, true);
  }
  copy::commit();
}

// Ends with the range's first tiles listed, and the first one's keys and queries in shared memory.
INLINE TileRange begin_range(const Params& params, Shared& shared, int warp) {
#pragma unroll 1
  for (bool is_guess = true;; is_guess = false) {
    const TileRange range = shared.scheduler.assign_range(params);
    const PageLookup lookup = list_tiles(params, shared, range, 0, warp);
    const Rows rows = shared.rows[warp][0];
    const KeyRun run = shared.runs[warp][0];
    prefetch_queries(params, rows);
    note_lengths(shared.scheduler.view(params.batch), rows.request, rows.first, rows.count, shared.records);
    wait_for_inputs();
    allow_next_kernel();  // no sooner: the top-k kernel reads the lengths before its own wait
    const BatchSnapshot now(params.batch);
    const int page = memory::load_relaxed_if(lookup.entry, lookup.entry);
    copy_keys(params, run, shared.stages[warp][0]);
    copy_group(params, rows.first, rows.count, shared.q, shared.records);
    const bool is_outdated = shared.scheduler.differs_from(now) || page != lookup.page;
    if (!sync_copies(is_guess && is_outdated)) return range;
  }
}

INLINE void score_tiles(const Params& params, Shared& shared, TileRange range, int warp) {
  // Or ptxas takes all that follows for divergent.
  if constexpr (FP4_KEYS) range.count = warp::uniform(range.count);
  if (range.count == 0) return;
#pragma unroll
  for (int ahead = 1; ahead < STAGES; ++ahead) copy_keys(params, shared.runs[warp][ahead], shared.stages[warp][ahead]);
#pragma unroll 1
  for (u32 next = 1;; ++next) {
    const Rows rows = shared.rows[warp][(next - 1) % LIST_SLOTS];
    const u32 seen = shared.runs[warp][(next - 1) % LIST_SLOTS].keys ? FULL_WARP : 0;
    // Votes and shuffles show the compiler what is uniform, which keeps wgmma's descriptors in uniform registers.
    const WarpTile tile = {rows.first, __shfl_sync(FULL_WARP, rows.count, 0), rows.position, seen};
    const Rows& upcoming = shared.rows[warp][next % LIST_SLOTS];
    KeyFragments keys;
    const int owner = FP4_KEYS ? registers::fresh_thread_index() / 32 : warp;  // which spares a register
    const KeyStage& stage = shared.stages[owner][(next - 1) % STAGES];
    read_keys(keys, stage);
    bool is_new = false;
    if (next < range.count) {
      __syncwarp();
      const u32 copied = next + STAGES - 1;  // past the range it has no keys
      if (copied % LISTED_TILES == 0) list_tiles(params, shared, range, copied, warp);
      copy_keys(params, shared.runs[warp][copied % LIST_SLOTS], stage);
      is_new = __any_sync(FULL_WARP, upcoming.first != rows.first || upcoming.count != rows.count);
      if (is_new) prefetch_queries(params, upcoming);
    }
    score_group(params, tile, keys, shared.q, shared.records);
    if (next == range.count) break;
    if (is_new) {
      __syncthreads();
      copy_group(params, upcoming.first, upcoming.count, shared.q, shared.records);
      note_lengths(shared.scheduler.view(params.batch), upcoming.request, upcoming.first, upcoming.count,
                   shared.records);
      sync_copies();
    }
    copy::wait<STAGES - 1>();
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    indexer_logits(const __grid_constant__ Params given) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) == SHARED_BYTES, "the launcher allots another size");
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_index();
  Params params = given;
  params.dim = ROW_BYTES;
  score_tiles(params, shared, begin_range(params, shared, warp), warp);
  if (params.clean_width) clean_rows(params, warp);
}
