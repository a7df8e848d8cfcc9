// Sparse attention for 64 heads a block, on wgmma. A block has an SM to itself.
//
// One warpgroup keeps the queries in registers, scores tiles of 64 keys and runs the softmax. Two more hold half of
// the output each, and refill their half of a stage as soon as they have used it. With no queries in shared memory
// there is room for three stages. Bound by the tensor cores, and for quantised caches by the widening beside them.
#include "sm90/attention/many_heads/stages.cuh"
#include "sm90/attention/many_heads/wgmma.cuh"

constexpr int SCORE_BARRIER = 1;
constexpr int QUERY_STAGE = STAGES - 1;
constexpr int REGISTER_STEPS = VALUE_DIM / 16 - 1;

INLINE u64 row_major(u32 panel) { return matrix_descriptor(panel, 16, 8 * PANEL_ROW_BYTES, Swizzle::bytes128); }

INLINE void fetch_queries(const Params& params, const Work& work, Shared& shared) {
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int head = pass * 16 + threadIdx.x / 8;
#pragma unroll
    for (int panel = 0; panel < KEY_DIM / 64; ++panel) {
      const u8* to = panel < VALUE_PANELS ? shared.stages[QUERY_STAGE] + panel * PANEL_BYTES : shared.query_rope;
      copy_async<16>(shared_address(to) + swizzled(head, chunk),
                     query_at(params, work.row, work.first_head + head, panel * 64) + chunk * 8);
    }
  }
  const int head = threadIdx.x / 2;
  copy_async<16>(shared_address(&shared.query_end[chunk % 2][head]),
                 query_at(params, work.row, work.first_head + head, REGISTER_STEPS * 16) + chunk % 2 * 8);
  copies_commit();
}

// Finds each cache's last column that names a position in range, so that trailing padding costs nothing, and returns
// the block's number of tiles. It also brings the indices into L1.
INLINE int count_tiles(const Params& params, const Work& work, Shared& shared) {
  constexpr int BATCH = 6;
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    const RowView view = view_row(source.batch, work.row);
    const u32 columns = columns_of(source, view, work.row);
    u32 used = source.indices ? 0 : columns;
    for (u32 first = threadIdx.x; source.indices && first < columns; first += BATCH * THREADS) {
      const int* indices = source.indices + work.row * source.index_stride;
      u32 positions[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) positions[i] = first + i * THREADS < columns ? indices[first + i * THREADS] : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (positions[i] < view.length) used = first + i * THREADS + 1;
    }
    used = __reduce_max_sync(FULL_WARP, used);
    if (lane_index() == 0) shared.columns[which][threadIdx.x / 32] = used;
    if (threadIdx.x == 0) shared.views[which] = view;
  }
  __syncthreads();
  int tiles = 0;
  for (int which = 0; which < params.num_sources; ++which) {
    const u32 used = __reduce_max_sync(FULL_WARP, shared.columns[which][lane_index() % (THREADS / 32)]);
    tiles += tiles_of<TILE>(params, work, which, used);
    if (threadIdx.x == 0) shared.used_columns[which] = used;
    if (threadIdx.x == 0 && which == 0) shared.first_source_tiles = tiles;
  }
  __syncthreads();
  return tiles;
}

INLINE void issue_scores(float (&scores)[32], const u32 (&query)[REGISTER_STEPS][4], const Shared& shared, u32 stage) {
  const u64 keys = row_major(stage);
  wgmma_fence();
  const auto keys_at = [keys](int step) { return keys + step / 4 * (PANEL_BYTES / 16) + step % 4 * 2; };
  score_keys<false>(scores, query[0], keys);
  score_keys(scores, matrix_descriptor(shared_address(shared.query_end), HEADS * 16, 8 * 16, Swizzle::none),
             keys_at(REGISTER_STEPS));
#pragma unroll
  for (int step = 0; step < (ROPE ? 4 : 0); ++step)
    score_keys(scores, row_major(shared_address(shared.query_rope)) + step * 2, keys_at(VALUE_DIM / 16 + step));
#pragma unroll
  for (int step = 1; step < REGISTER_STEPS; ++step) score_keys<true>(scores, query[step], keys_at(step));
  wgmma_commit();
}

INLINE void score_tiles(const Params& params, Shared& shared, int tiles, int warp) {
  const int lane = lane_index();
  const u32 fragment = swizzled(warp * 16 + lane % 16, lane / 16);  // of step 0; a step flips bits 5 and 6
  copies_wait<0>();
  async_proxy_fence();
  named_sync(SCORE_BARRIER, 128);
  u32 query[REGISTER_STEPS][4];
#pragma unroll
  for (int step = 0; step < REGISTER_STEPS; ++step)
    load_matrices(query[step], shared_address(shared.stages[QUERY_STAGE]) + step / 4 * PANEL_BYTES + (fragment ^ step % 4 * 32));
  barrier_arrive(shared_address(&shared.query_read));

  Softmax softmax;
  Ring<STAGES> ring;
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    const u32 stage = shared_address(shared.stages[ring.stage]);
    float scores[32], factors[2];
    barrier_wait(shared_address(&shared.barriers[ring.stage].filled), ring.parity);
    if constexpr (!QUANTIZED) async_proxy_fence();
    issue_scores(scores, query, shared, stage);
    if (HELD_HALVES && tile > 0) barrier_arrive(shared_address(&shared.barriers[ring.previous()].overtaken));
    const u64 seen = *reinterpret_cast<const u64*>(shared.seen[ring.stage]);
    wgmma_wait<0>();
    pin_registers(scores);

#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = __fmul_rn(scores[i], params.scale_log2);
    if (~seen) {
      const u64 own = seen >> lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 32; ++i)
        if (!(own >> (i / 4 * 8 + i % 2) & 1)) scores[i] = -infinity();
    }
    softmax.raise(scores, factors);
    if (lane % 4 == 0) shared.factors[ring.stage][threadIdx.x / 4] = {factors[0], factors[1]};
    if constexpr (ROPE) named_sync(SCORE_BARRIER, 128);  // every warp has read the rope that the weights replace
    softmax.to_weights(scores);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto pair = [&](int i) { return pack_elements(scores[step * 8 + 2 * i], scores[step * 8 + 2 * i + 1]); };
      store_matrices(stage + LAST_PANEL + (fragment ^ step * 32), pair(0), pair(1), pair(2), pair(3));
    }
    async_proxy_fence();
    barrier_arrive(shared_address(&shared.barriers[ring.stage].weighted));
  }
  if (HELD_HALVES && tiles > 0) barrier_arrive(shared_address(&shared.barriers[ring.previous()].overtaken));
  named_sync(0, THREADS);
  softmax.summarize(shared.partial.summaries + warp * 16);
}

INLINE void fill_stages(const Params& params, const Work& work, Shared& shared, int tiles, int half, int warp) {
#pragma unroll 1
  for (int tile = 0; tile < STAGES; ++tile) {
    if (tile < tiles) {
      const KeyAddress address = find_key(params, work, shared, tile, warp);
      if (tile == QUERY_STAGE) barrier_wait(shared_address(&shared.query_read), 0);
      fetch_keys(address, shared, tile, half, warp);
    }
    if constexpr (QUANTIZED) copies_commit();
  }
  if constexpr (QUANTIZED) {
#pragma unroll 1
    for (int tile = 0; tile < min(tiles, 2); ++tile) {
      if (tile == 0) copies_wait<2>();
      else copies_wait<1>();
      widen_keys(shared, tile, half, warp);
    }
  }
}

INLINE void sum_values(const Params& params, const Work& work, Shared& shared, int tiles, int half, int warp) {
  fill_stages(params, work, shared, tiles, half, warp);
  float sums[128] = {};
  Ring<STAGES> ring;
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    StageBarriers& barriers = shared.barriers[ring.stage];
    const u32 stage = shared_address(shared.stages[ring.stage]);
    const bool refills = tile + STAGES < tiles;
    KeyAddress address;
    if (!QUANTIZED && refills) address = find_key(params, work, shared, tile + STAGES, warp);
    barrier_wait(shared_address(&barriers.weighted), ring.parity);
    const float2 factors = shared.factors[ring.stage][threadIdx.x % 128 / 4];
    if (__any_sync(FULL_WARP, factors.x != 1.0f || factors.y != 1.0f)) rescale_by_head(sums, {factors.x, factors.y});
    // Held back, a half keeps the tensor cores busy during the next softmax instead of delaying the scores before it.
    if (half >= 2 - HELD_HALVES) barrier_wait(shared_address(&barriers.overtaken), ring.parity);

    const u64 values = matrix_descriptor(stage + half * HALF_PANELS * PANEL_BYTES, PANEL_BYTES, 8 * PANEL_ROW_BYTES,
                                         Swizzle::bytes128);
    pin_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      weigh_values(sums, row_major(stage + LAST_PANEL) + step * 2, values + step * PANEL_ROW_BYTES);
    wgmma_commit();
    if (QUANTIZED && refills) address = find_key(params, work, shared, tile + STAGES, warp);
    wgmma_wait<0>();
    pin_registers(sums);

    if (refills) {
      barrier_arrive(shared_address(&barriers.drained[half]));
      barrier_wait(shared_address(&barriers.drained[half]), ring.parity);
      if (ROPE && half) barrier_wait(shared_address(&barriers.drained[0]), ring.parity);
      fetch_keys(address, shared, ring.stage, half, warp);
    }
    if constexpr (QUANTIZED) {
      copies_commit();
      copies_wait<1>();
      if (tile + 2 < tiles) widen_keys(shared, ring.previous(), half, warp);
    }
  }
  named_sync(0, THREADS);
#pragma unroll
  for (int i = 0; i < 128; i += 2) {
    float* head = shared.partial.sums[warp * 16 + i / 2 % 2 * 8 + lane_index() / 4];
    *reinterpret_cast<float2*>(head + half * 256 + key_of_score(i)) = {sums[i], sums[i + 1]};
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_many_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Work work = work_of_block<HEADS>(params);
  const int warp = warp_index();
  prefetch_inputs<HEADS, THREADS>(params, work);
  if (threadIdx.x < STAGES) {
    StageBarriers& barriers = shared.barriers[threadIdx.x];
    barrier_init(shared_address(&barriers.filled), FILL_ARRIVALS);
    barrier_init(shared_address(&barriers.weighted), 128);
    barrier_init(shared_address(&barriers.overtaken), 128);
    barrier_init(shared_address(&barriers.drained[0]), 128);
    barrier_init(shared_address(&barriers.drained[1]), 128);
    if (threadIdx.x == 0) barrier_init(shared_address(&shared.query_read), 128);
  }
  wait_for_inputs();
  allow_next_kernel();
  if (warp < 4) fetch_queries(params, work, shared);
  const int tiles = count_tiles(params, work, shared);
  if (warp < 4) {
    grow_registers<184>();
    score_tiles(params, shared, tiles, warp);
  } else {
    shrink_registers<160>();
    sum_values(params, work, shared, tiles, warp / 4 - 1, warp % 4);
  }
  merge_and_write(params, work, shared.partial, warp, THREADS / 32);
}
