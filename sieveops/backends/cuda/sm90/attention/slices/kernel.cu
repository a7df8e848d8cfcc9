// Sparse attention over 16-bit keys whose values are not 512 wide, on mma.sync.
//
// Warps have no roles. Each sums a slice of 128 values for all the block's heads, and a team of them covers a key.
// A team looks up, copies and attends to tiles of its own, and the teams meet at the row's end.
// Narrow keys are bound by the gather, and wide ones by the steps that a tile takes one after another.
//
//   barrier           who arrives                                          who waits
//   the block's       every thread, with the queries or its sums           every thread
//   Team::sync        a team, when a tile has landed and when it is done   the team
//   1 + a warpgroup   that warpgroup, searching a row for its padding      the warpgroup
// and in a split row:
//   the cluster's     every thread, once the barrier is set up             every thread, before it sends
//   parts_delivered   bytes from the other blocks; every thread            every thread
#include "sm90/attention/padding.cuh"
#include "sm90/attention/slices/merge.cuh"
#include "sm90/attention/slices/sums.cuh"

// Fewer columns than this, for each block, take no longer than the search for padding.
constexpr int FEWEST_COLUMNS_TO_TRIM = 3 * TEAMS * TILE;

INLINE void copy_queries(const Params& params, const Task& task, Shared& shared) {
  const int head = threadIdx.x / SEGMENT_CHUNKS, chunk = threadIdx.x % SEGMENT_CHUNKS;
  if (head >= HEADS) return;
#pragma unroll
  for (int dim = 0; dim < KEY_DIM; dim += SEGMENT_DIM) {
    copy::async(shared.queries() + place_in_rows(head, dim, chunk),
                query_at(params, task.row, task.first_head + head, dim) + chunk * 8);
  }
  if (params.sink && chunk == 0 && head < heads_of(params, task))
    copy::async_cached<sizeof(float)>(shared_address(shared.sinks + head), params.sink + task.first_head + head);
}

// Positions are read three tiles ahead of the sums, pages two, and keys one.
INLINE void attend_source(const Params& params, const Task& task, const KeySource& source, Shared& shared, int warp,
                          Team& team, RunningSums& sums) {
  const int slice = warp % SLICES, warpgroup = WARPS > 4 ? warp / 4 : 0;
  Workspace& workspace = shared.of_team[warp / SLICES];
  const u32 stride = params.splits * TEAMS * TILE;
  u32 first = (warp / SLICES * params.splits + task.split) * TILE;  // a tile's column
  const int position = position_in_column(source, task.row, first + lane_index(), source.width);
  int later = position_in_column(source, task.row, first + stride + lane_index(), source.width);
  const int* const indices = source.indices ? source.indices + task.row * source.index_stride : nullptr;
  const u32 last = last_position<FEWEST_COLUMNS_TO_TRIM>(params, source, indices);
  RowView view = view_row(source.batch, task.row);
  registers::pin_global(view.pages);
  const u32 usable = columns_of(source, view, task.row);
  const u32 columns = warp::uniform(
      trim_padding(source, indices, usable, view.length, last, shared.used_by_warp[warpgroup], 1 + warpgroup));
  Location next = look_up(source.batch, view, first + lane_index() < columns ? position : -1);
  if (&source == params.sources) {
    copy::commit_and_wait();
    __syncthreads();
    team.take_queries(shared.queries(), slice);
  }
#pragma unroll 1
  for (u32 stage = 0, seen = 0; first < columns || seen; stage ^= 1) {
    const u8* const record = record_at(source, within_cache(source.batch, next));
    const u32 coming = __ballot_sync(FULL_WARP, record != nullptr);
    if (coming) Team::copy_tile(record, shared_address(workspace.stages[stage]), slice);
    copy::commit();
    first += stride;
    next = look_up(source.batch, view, first + lane_index() < columns ? later : -1);
    later = position_in_column(source, task.row, first + stride + lane_index(), columns);
    if (seen) {
      const u32 keys = shared_address(workspace.stages[stage ^ 1]);
      copy::wait<1>();
      Team::sync();
      Scores scores = {};
      team.score(shared.scoring, keys, slice, scores);
      sums.add_tile(scores, keys + slice * SLICE_DIM * 2, seen, params.scale_log2);
      Team::sync();
    }
    seen = coming;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_slices(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_index(), row = cluster::index() / params.head_groups;
  const int first_head = (cluster::index() - row * params.head_groups) * HEADS;
  const Task task = {row, first_head, static_cast<int>(cluster::rank())};
  if (threadIdx.x == 0) shared.task = task;
  if (is_split(params)) {
    if (threadIdx.x == 0) {
      mbarrier::init(shared.parts_delivered, 1 + THREADS);
      expect_parts(params, task, shared);
      mbarrier::fence_init();
    }
    __syncwarp();
    cluster::arrive_relaxed();
  }
  prefetch_inputs<HEADS, THREADS>(params, task);
  wait_for_inputs();
  allow_next_kernel();
  copy_queries(params, task, shared);
  Team team;
  RunningSums sums;
#pragma unroll 1
  for (const KeySource* source = params.sources; source < params.sources + params.num_sources; ++source)
    attend_source(params, task, *source, shared, warp, team, sums);
  sums.write(shared.of_team[warp / SLICES].parts[warp % SLICES]);
  __syncthreads();
  finish_row(params, Task(shared.task), shared, warp);
}
