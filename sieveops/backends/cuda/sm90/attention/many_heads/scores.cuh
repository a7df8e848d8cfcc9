// The score warpgroup: it keeps a task's queries in registers, and turns each tile of keys into softmax weights.
#pragma once
#include "sm90/attention/many_heads/merge.cuh"

constexpr int REGISTER_STEPS = VALUE_DIM / 16 - 1;

// Weights are handed over only once the next scores are under way, so that their product keeps the tensor cores busy
// during the next softmax. With fp8 keys the value warps are the slower side, and go first.
constexpr bool HOLDS_WEIGHTS = !QUANTIZED;

using Queries = u32[REGISTER_STEPS][4];

// Moves the queries out of their stage.
INLINE void take_queries(Queries& queries, Shared& shared, u32 stage, int warp) {
  if constexpr (ROPE) {
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) chunks[i] = memory::load_shared(stage + PANEL_OFFSET + (i * 128 + threadIdx.x) * 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<uint4*>(shared.query_rope)[i * 128 + threadIdx.x] = chunks[i];
  }
  const int head = warp * 16 + lane_index() % 16, side = lane_index() / 16;
  const auto chunk = [&](int step) { return stage + step / 4 * ATOM_BYTES + (in_groups(head, side) ^ step % 4 * 32); };
  shared.query_end[side][head] = memory::load_shared(chunk(REGISTER_STEPS));
#pragma unroll
  for (int step = 0; step < REGISTER_STEPS; ++step) matrix::load(queries[step], chunk(step));
}

INLINE void issue_scores(float (&scores)[32], const Queries& queries, const Shared& shared, u32 stage) {
  const u64 keys = wgmma::descriptor(stage, 16, GROUP_BYTES, wgmma::Swizzle::bytes128);
  const u64 query_end = wgmma::descriptor(shared_address(shared.query_end), HEADS * 16, 8 * 16, wgmma::Swizzle::none);
  const u64 query_rope = panel_descriptor(shared_address(shared.query_rope));
  const auto keys_at = [keys](int step) { return keys + step / 4 * (ATOM_BYTES / 16) + step % 4 * 2; };
  wgmma::fence();
  wgmma::m64n64k16<OPERAND, false>(scores, queries[0], keys);
  wgmma::m64n64k16<OPERAND>(scores, query_end, keys_at(REGISTER_STEPS));
#pragma unroll
  for (int step = 0; step < (ROPE ? 4 : 0); ++step)
    wgmma::m64n64k16<OPERAND>(scores, query_rope + step * 2, panel_descriptor(stage + PANEL_OFFSET) + step * 2);
#pragma unroll
  for (int step = 1; step < REGISTER_STEPS; ++step)
    wgmma::m64n64k16<OPERAND, true>(scores, queries[step], keys_at(step));
  wgmma::commit();
}

INLINE void scale_and_mask(float (&scores)[32], float scale, u64 seen) {
#pragma unroll
  for (int i = 0; i < 32; ++i) scores[i] = __fmul_rn(scores[i], scale);
  if (!~seen) return;
  const u64 own = seen >> lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 32; ++i)
    if (!(own >> (i / 4 * 8 + i % 2) & 1)) scores[i] = -infinity();
}

// For a group of rows. Bit i of `picked` is set if score i's row picked its key.
INLINE void scale_and_mask_by_row(float (&scores)[32], float scale, u32 picked) {
#pragma unroll
  for (int i = 0; i < 32; ++i) scores[i] = __fmul_rn(scores[i], scale);
  registers::fence(scores);  // or each product would be predicated, with a load of the scale of its own
#pragma unroll
  for (int i = 0; i < 32; ++i) scores[i] = picked >> i & 1 ? scores[i] : -infinity();
}

INLINE void store_weights(const float (&weights)[32], u32 stage, int warp) {
  const u32 row = stage + PANEL_OFFSET + in_panel(warp * 16 + lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const auto pair = [&](int i) {
      return codec::pack<OPERAND>(weights[step * 8 + 2 * i], weights[step * 8 + 2 * i + 1]);
    };
    matrix::store(row ^ step * 32, pair(0), pair(1), pair(2), pair(3));
  }
}

INLINE Softmax score_tiles(const Params& params, Shared& shared, const Queries& queries, PipelineState& pipeline,
                           int tiles, int warp, u32 first_mask) {
  Softmax softmax;
  u32 picked = GROUPED ? params.groups.masks[first_mask] : 0;  // read a tile ahead
  for (int tile = 0; tile < tiles; ++tile, pipeline.advance()) {
    const u32 stage = shared_address(shared.stages[pipeline.stage]);
    float scores[32], factors[2];
    mbarrier::wait(shared.full[pipeline.stage], pipeline.parity);
    copy::fence_async_proxy();  // in the value warps it would also wait for their next copies
    issue_scores(scores, queries, shared, stage);
    if (HOLDS_WEIGHTS && tile > 0) mbarrier::arrive(shared.weights_ready[pipeline.previous()]);
    const u64 seen = *reinterpret_cast<const u64*>(shared.seen[pipeline.stage]);
    wgmma::wait<0>();
    registers::fence(scores);

    if constexpr (GROUPED) {
      scale_and_mask_by_row(scores, params.scale_log2, picked);
      picked = params.groups.masks[first_mask + min(tile + 1, tiles - 1) * MASK_WORDS];
    } else {
      scale_and_mask(scores, params.scale_log2, seen);
    }
    softmax.raise(scores, factors);
    if (lane_index() % 4 == 0) shared.factors[pipeline.stage][threadIdx.x / 4] = {factors[0], factors[1]};
    block::sync(SCORE_BARRIER, 32 * SCORE_WARPS);  // every warp has read the rope that the weights replace
    softmax.to_weights(scores);
    store_weights(scores, stage, warp);
    if (!HOLDS_WEIGHTS || tile == tiles - 1) {
      copy::fence_async_proxy();
      mbarrier::arrive(shared.weights_ready[pipeline.stage]);
    }
  }
  return softmax;
}

INLINE void score_tasks(const Params& params, Shared& shared, int warp) {
  PipelineState pipeline = {STAGES};
  float2 factors = {};
  for (u32 task_id = first_task(params), side = 0;; task_id += task_step(), side ^= 1) {
    const u32 next_id = task_id + task_step();
    if (warp < 2 && is_task(params, next_id)) find_range(params, next_id, warp, shared.ranges[side ^ 1]);
    mbarrier::wait(shared.full[pipeline.stage], pipeline.parity);
    if (lane_index() % 4 == 0) shared.factors[pipeline.stage][threadIdx.x / 4] = factors;
    if (!is_task(params, task_id)) return mbarrier::arrive(shared.weights_ready[pipeline.stage]);
    Queries queries;
    take_queries(queries, shared, shared_address(shared.stages[pipeline.stage]), warp);
    mbarrier::arrive(shared.weights_ready[pipeline.stage]);
    pipeline.advance();
    block::sync(SCORE_BARRIER, 32 * SCORE_WARPS);

    const int tiles = tiles_of_task(params, task_id, shared.ranges[side]);
    const u32 first_mask =
        GROUPED ? task_at(params, task_id).row * params.groups.mask_words + mask_word(warp, lane_index() % 4) : 0;
    const Softmax softmax = score_tiles(params, shared, queries, pipeline, tiles, warp, first_mask);
    if (is_split(params)) return weigh_blocks(params, task_at(params, task_id), shared, softmax, warp);
    factors = finish_heads(params, task_at(params, task_id), softmax, warp);
  }
}
