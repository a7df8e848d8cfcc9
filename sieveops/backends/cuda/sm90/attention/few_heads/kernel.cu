// Sparse attention for 16 heads a block, on mma.sync. A block has an SM to itself.
//
// Tiles of keys pass through a ring in shared memory: four warps load them, four score them in turn, and eight sum a
// slice of their values each. Keys are never rewritten in shared memory; fp8 is widened in registers.
// Bound by the gather, from memory in decode and from L2 in prefill.
#include "sm90/attention/few_heads/merge.cuh"
#include "sm90/attention/few_heads/score.cuh"
#include "sm90/hopper.cuh"

INLINE Work work_of_cluster(const Params& params) {
  u32 cluster;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(cluster));
  const u32 row = params.head_groups == 1 ? cluster : cluster / params.head_groups;
  return {static_cast<int>(row), static_cast<int>(cluster - row * params.head_groups) * HEADS, static_cast<int>(cluster_rank())};
}

INLINE void init_barriers(Shared& shared, int warp) {
  for (int stage = warp; stage < STAGES; stage += THREADS / 32) {
    barrier_init(shared_address(&shared.barriers[stage].filled), LOADERS);
    barrier_init(shared_address(&shared.barriers[stage].weighted), 1);
    barrier_init(shared_address(&shared.barriers[stage].drained), SLICES);
  }
  if (warp == THREADS / 32 - 1) {
    barrier_init(shared_address(&shared.query_read), SCORERS);
    barrier_init(shared_address(&shared.delivered), 1);
  }
  barrier_init_fence();
}

INLINE int count_tiles(const Params& params, const Work& work) {
  int tiles = 0;
#pragma unroll 1
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    tiles += tiles_of<TILE>(params, work, which, columns_of(source, view_row(source.batch, work.row), work.row));
  }
  return tiles;
}

// The cluster's barrier says that every block's inbox is free. The other warps arrive on it at their start.
INLINE void sum_and_write(const Params& params, const Work& work, Shared& shared, int slice) {
  const int tiles = shared.num_tiles;
  const bool splits = params.splits > 1, spares_inbox = tiles <= PRIVATE_STAGES;
  if (splits && spares_inbox) cluster_arrive_relaxed();
  float4 pieces[SLICE_PIECES];
  if (FP8_DIM == VALUE_DIM || (QUANTIZED && slice * SLICE_DIM < FP8_DIM)) sum_values<true>(shared, tiles, slice, pieces);
  else sum_values<false>(shared, tiles, slice, pieces);
  if (splits && !spares_inbox) cluster_arrive_relaxed();
  STAMP(3);
  named_sync(SUMMARY_BARRIER, MATH_THREADS);
  if (splits) {
    cluster_wait();
    STAMP(4);
    merge_and_write(params, work, shared, slice, pieces);
  } else {
    write_alone(params, work, shared, slice, pieces);
  }
  STAMP(7);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_few_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  STAMP(0);
  const Work work = work_of_cluster(params);
  const int warp = warp_index();
  if (elected()) init_barriers(shared, warp);
  __syncthreads();
  if (warp >= SCORERS + SLICES) {
    shrink_registers<56>();
    if (params.splits > 1) cluster_arrive_relaxed();
    load_keys(params, work, shared, warp - SCORERS - SLICES);
    if (params.splits > 1) cluster_wait();
  } else if (warp >= SCORERS) {
    shrink_registers<104>();
    stage_queries(params, work, shared, warp - SCORERS);
    STAMP(2);
    named_sync(QUERY_BARRIER, MATH_THREADS);
    sum_and_write(params, work, shared, warp - SCORERS);
  } else {
    grow_registers<248>();
    if (threadIdx.x == 32) barrier_arrive_expecting(shared_address(&shared.delivered), inbox_bytes(work.split, params.splits));
    wait_for_inputs();
    allow_next_kernel();
    if (warp == 0) {
      const int tiles = count_tiles(params, work);
      if (lane_index() == 0) shared.num_tiles = tiles;
    }
    STAMP(1);
    named_sync(QUERY_BARRIER, MATH_THREADS);
    score_tiles(params, shared, warp);
    named_arrive(SUMMARY_BARRIER, MATH_THREADS);
    if (params.splits > 1) cluster_wait();
  }
}
