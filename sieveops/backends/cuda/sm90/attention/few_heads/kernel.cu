// Sparse attention for 16 heads a block, on mma.sync. A block has an SM to itself.
//
// Tiles of keys pass through a pipeline in shared memory. Four producer warps load them, four score warps take them in
// turn, and eight value warps sum a slice of their values each. fp8 is widened in registers, and only microscaled keys
// in shared memory. Bound by the gather in decode. In prefill 16-bit keys are bound by L2, and others by the widening.
//
//   barrier               who arrives                                      who waits
//   full[stage]           a lane of each producer, and the copies' bytes   the tile's score warp
//   weights_ready[stage]  the tile's score warp                            value warps
//   empty[stage]          value warps                                      producers; the stage's next score warp
//   SCORE_BARRIER         score warps, with the queries and the summaries  score warps
//   PRODUCER_BARRIER      producers, searching a row for its padding       producers
//   factors_ready         score warps, at a row's end                      value warps
//   factors_read          value warps                                      score warps, a row later
// and with microscaled keys:
//   landed[stage]         a lane of each producer, and the copies' bytes   value warps
//   full[stage]           value warps instead, with the keys widened       the tile's score warp
// and in a split row:
//   the cluster's         every thread, once the barriers are set up       every thread, before it sends
//   summaries_delivered   bytes from every block's score warps             score warps
//   pieces_delivered      bytes from the other blocks; all consumers       value warps
#include "sm90/attention/few_heads/merge.cuh"
#include "sm90/attention/few_heads/producer.cuh"
#include "sm90/attention/few_heads/scores.cuh"

INLINE void init_barriers(Shared& shared, int warp) {
  for (int stage = warp; stage < STAGES; stage += THREADS / 32) {
    if constexpr (MICROSCALED) mbarrier::init(shared.landings()[stage].landed, PRODUCERS);
    mbarrier::init(shared.barriers[stage].full, MICROSCALED ? VALUE_WARPS * 32 : PRODUCERS);
    mbarrier::init(shared.barriers[stage].weights_ready, 32);
    mbarrier::init(shared.barriers[stage].empty, VALUE_WARPS * 32);
  }
  if (warp == THREADS / 32 - 1) {
    mbarrier::init(shared.factors_ready, SCORE_WARPS * 32);
    mbarrier::init(shared.factors_read, VALUE_WARPS * 32);
    mbarrier::init(shared.summaries_delivered, 1);
    mbarrier::init(shared.pieces_delivered, 1 + (SCORE_WARPS + VALUE_WARPS) * 32);
  }
  mbarrier::fence_init();
}

INLINE int count_tiles(const Params& params, const Task& task, Shared& shared) {
  int tiles = 0;
#pragma unroll 1
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    const int* const indices = source.indices ? source.indices + task.row * source.index_stride : nullptr;
    const u32 last = last_position<FEWEST_COLUMNS_TO_TRIM>(params, source, indices);
    const RowView view = view_row(source.batch, task.row);
    const u32 columns = trim_padding(source, indices, columns_of(source, view, task.row), view.length, last,
                                     shared.used_by_score_warp, SCORE_BARRIER);
    tiles += max(tiles_of<TILE>(params, task, which, columns_in_range(params, task, which, columns)), which == 0);
  }
  return warp::uniform(tiles);
}

INLINE void score_rows(const Params& params, Shared& shared, int scorer) {
  u32 place = 0;  // in two rounds of the pipeline
  Scheduler scheduler(params);
  QueryChunks(params, scheduler.task(params)).prefetch();
  wait_for_inputs();
  allow_next_kernel();
  for (; scheduler.has_task(params); scheduler.advance(params)) {
    const Task task = scheduler.task(params);
    QueryChunks chunks(params, task);
    chunks.fetch();
    const int tiles = count_tiles(params, task, shared);
    chunks.store(shared);
    Scheduler next = scheduler;
    next.advance(params);
    if (next.has_task(params)) QueryChunks(params, next.task(params)).prefetch();
    block::sync(SCORE_BARRIER, SCORE_WARPS * 32);
    Query query;
    load_query(shared, query);
    const PipelineState pipeline = {pipeline_stages(params), static_cast<int>(place % STAGES), place / STAGES};
    score_tiles(params, query, tiles, pipeline, shared, scorer);
    place = (place + tiles) % (2 * STAGES);
    publish_factors(params, task, shared, scheduler.parity);
  }
}

INLINE void sum_rows(const Params& params, Shared& shared, int slice) {
  PipelineState pipeline = {pipeline_stages(params)};
  Widener widener = {pipeline};
  wait_for_inputs();
#pragma unroll 1
  for (int tile = 0; MICROSCALED && tile < TILES_AHEAD; ++tile) widener.widen_next(shared, slice);
  for (Scheduler scheduler(params); scheduler.has_task(params); scheduler.advance(params)) {
    const bool is_fp8 = FP8_DIM == VALUE_DIM || (QUANTIZED && slice * SLICE_DIM < FP8_DIM);
    const SliceSums sums = is_fp8 ? sum_values<Fp8Values, true>(shared, pipeline, widener, slice)
                                  : sum_values<PlainValues, false>(shared, pipeline, widener, slice);
    write_output(params, scheduler.task(params), shared, scheduler.parity, slice, sums);
  }
}

// Warps pass the cluster's barrier before they send anything, so that every block's own barriers are ready.
extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_few_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (has_no_task(params)) return;
  const int warp = warp_index();
  if (warp::elect()) init_barriers(shared, warp);
  __syncthreads();
  if (is_split(params)) cluster::arrive_relaxed();
  if (warp >= SCORE_WARPS + VALUE_WARPS) {
    registers::shrink<56>();
    produce_rows(params, shared, warp - SCORE_WARPS - VALUE_WARPS);
    if (is_split(params)) cluster::wait();
  } else if (warp >= SCORE_WARPS) {
    registers::shrink<104>();
    if (is_split(params) && threadIdx.x == SCORE_WARPS * 32) expect_deliveries(shared, params.splits);
    __syncwarp();
    sum_rows(params, shared, warp - SCORE_WARPS);
  } else {
    registers::grow<248>();
    score_rows(params, shared, warp);
  }
}
