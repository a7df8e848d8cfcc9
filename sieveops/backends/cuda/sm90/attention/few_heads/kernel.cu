// Sparse attention for 16 heads a block, on mma.sync. A block has an SM to itself.
//
// Tiles of keys pass through a ring in shared memory: four warps load them, four score them in turn, and eight sum a
// slice of their values each. Keys are never rewritten in shared memory; fp8 is widened in registers.
// Bound by the gather in decode. In prefill 16-bit keys are bound by L2, and fp8 keys by the widening.
#include "sm90/attention/few_heads/load.cuh"
#include "sm90/attention/few_heads/merge.cuh"
#include "sm90/attention/few_heads/score.cuh"
#include "sm90/hopper.cuh"

INLINE void init_barriers(Shared& shared, int warp) {
  for (int stage = warp; stage < STAGES; stage += THREADS / 32) {
    barrier_init(shared_address(&shared.barriers[stage].filled), LOADERS);
    barrier_init(shared_address(&shared.barriers[stage].weighted), 32);
    barrier_init(shared_address(&shared.barriers[stage].drained), SLICES * 32);
  }
  if (warp == THREADS / 32 - 1) {
    barrier_init(shared_address(&shared.factored), SCORERS * 32);
    barrier_init(shared_address(&shared.factors_read), SLICES * 32);
    barrier_init(shared_address(&shared.summaries_delivered), 1);
    barrier_init(shared_address(&shared.pieces_delivered), 1 + (SCORERS + SLICES) * 32);
  }
  barrier_init_fence();
}

INLINE int count_tiles(const Params& params, const Work& work) {
  int tiles = 0;
#pragma unroll 1
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    const u32 columns = columns_of(source, view_row(source.batch, work.row), work.row);
    tiles += max(tiles_of<TILE>(params, work, which, columns), which == 0);
  }
  return __reduce_max_sync(FULL_WARP, tiles);  // the same in all lanes: this keeps it in a uniform register
}

INLINE void score_rows(const Params& params, Shared& shared, int scorer) {
  u32 place = 0;  // in two laps of the ring
  Turn turn(params);
  QueryShare(params, turn.work(params)).prefetch();
  wait_for_inputs();
  allow_next_kernel();
  for (; turn.remains(params); turn.advance()) {
    const Work work = turn.work(params);
    QueryShare share(params, work);
    share.fetch();
    const int tiles = count_tiles(params, work);
    share.store(shared);
    Turn next = turn;
    next.advance();
    if (next.remains(params)) QueryShare(params, next.work(params)).prefetch();
    named_sync(SCORER_BARRIER, SCORERS * 32);
    Query query;
    load_query(shared, query);
    const Ring ring = {ring_length(params), static_cast<int>(place % STAGES), place / STAGES};
    score_tiles(params, query, tiles, ring, shared, scorer);
    place = (place + tiles) % (2 * STAGES);
    publish_factors(params, work, shared, turn.parity);
  }
}

INLINE void sum_rows(const Params& params, Shared& shared, int slice) {
  Ring ring = {ring_length(params)};
  wait_for_inputs();
  for (Turn turn(params); turn.remains(params); turn.advance()) {
    const bool is_fp8 = FP8_DIM == VALUE_DIM || (QUANTIZED && slice * SLICE_DIM < FP8_DIM);
    const SliceSums sums =
        is_fp8 ? sum_values<Fp8Values, true>(shared, ring, slice) : sum_values<PlainValues, false>(shared, ring, slice);
    write_output(params, turn.work(params), shared, turn.parity, slice, sums);
  }
}

// Warps pass the cluster's barrier before they send anything, so that every block's own barriers are ready.
extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_few_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_index();
  if (elected()) init_barriers(shared, warp);
  __syncthreads();
  if (params.splits > 1) cluster_arrive_relaxed();
  if (warp >= SCORERS + SLICES) {
    shrink_registers<56>();
    load_rows(params, shared, warp - SCORERS - SLICES);
    if (params.splits > 1) cluster_wait();
  } else if (warp >= SCORERS) {
    shrink_registers<104>();
    if (params.splits > 1 && threadIdx.x == SCORERS * 32) expect_deliveries(shared, params.splits);
    __syncwarp();
    sum_rows(params, shared, warp - SCORERS);
  } else {
    grow_registers<248>();
    score_rows(params, shared, warp);
  }
}
