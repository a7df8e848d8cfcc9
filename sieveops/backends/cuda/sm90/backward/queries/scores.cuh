// The score warpgroup: it keeps a task's heads in registers, and turns each tile of keys into factors.
//
// A thread's upper row is a head's query and its lower row that head's output gradient. So one product gives it both
// the dot and the weight's gradient of 16 picks.
#pragma once
#include "include/copy.cuh"
#include "include/matrix.cuh"
#include "include/registers.cuh"
#include "sm90/backward/queries/shared.cuh"

constexpr int SCORE_STEPS = KEY_DIM / 16;
using HeadFragments = u32[SCORE_STEPS][4];

INLINE void take_heads(HeadFragments& heads, u32 stage, int warp) {
  const u32 own = stage + swizzled(warp * 16 + lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int step = 0; step < SCORE_STEPS; ++step)
    matrix::load(heads[step], (own ^ step % 4 * 32) + step / 4 * PANEL_BYTES);
}

INLINE void issue_dots(float (&dots)[32], const HeadFragments& heads, u32 stage) {
  const u64 keys = describe_panel(stage);
  wgmma::fence();
  wgmma::m64n64k16<OPERAND, false>(dots, heads[0], keys);
#pragma unroll
  for (int step = 1; step < SCORE_STEPS; ++step)
    wgmma::m64n64k16<OPERAND, true>(dots, heads[step], keys + step / 4 * (PANEL_BYTES / 16) + step % 4 * 2);
  wgmma::commit();
}

// For each 8 keys, a pair of the dots' gradients and a pair of weights. A repeated pick counts that many times.
INLINE void to_factors(u32 (&pairs)[16], const float (&dots)[32], const float2 (&repeats)[8], const HeadTerms& terms,
                       float scale_log2) {
#pragma unroll
  for (int eight = 0; eight < 8; ++eight) {
    float gradients[2], weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float times = i ? repeats[eight].y : repeats[eight].x;
      // Not `fast_exp2`: a subnormal weight may have a normal gradient.
      const float among_keys = times * exp2f(fmaf(dots[eight * 4 + i], scale_log2, -terms.lse_log2));
      gradients[i] = times > 0.0f ? among_keys * fmaf(dots[eight * 4 + 2 + i], terms.slope, terms.offset) : 0.0f;
      weights[i] = among_keys * terms.share;  // those of the padding are never used
    }
    pairs[2 * eight] = codec::pack<OPERAND>(gradients[0], gradients[1]);
    pairs[2 * eight + 1] = codec::pack<OPERAND>(weights[0], weights[1]);
  }
}

INLINE void store_factors(const u32 (&pairs)[16], Shared& shared, int warp) {
  const int lane = lane_index();
  const u32 own = shared_address(shared.factors) + swizzled(lane / 8 % 2 * HEADS + warp * 8 + lane % 8, lane / 16);
#pragma unroll
  for (int i = 0; i < 16; i += 4) matrix::store(own ^ i * 8, pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
}

INLINE void score(const Params& params, Shared& shared, int warp) {
  PipelineState pipeline = {STAGES};
  u32 terms_parity = 0, factors_parity = 1;
  for (Task task(params); task.exists(); task.advance(params), terms_parity ^= 1) {
    HeadFragments heads;
    mbarrier::wait(shared.full[pipeline.stage], pipeline.parity);
    take_heads(heads, shared.stage(pipeline.stage), warp);
    mbarrier::arrive(shared.empty[pipeline.stage]);
    pipeline.advance();
    mbarrier::wait(shared.terms_ready, terms_parity);
    const HeadTerms terms = shared.terms[threadIdx.x / 4];
    mbarrier::arrive(shared.terms_taken);

#pragma unroll 1
    for (int tile = 0; tile < task.tiles; ++tile, pipeline.advance(), factors_parity ^= 1) {
      float dots[32];
      mbarrier::wait(shared.full[pipeline.stage], pipeline.parity);
      copy::fence_async_proxy();
      issue_dots(dots, heads, shared.stage(pipeline.stage));
      // Held back until now, the last factors' product keeps the tensor cores busy while the next are worked out.
      if (tile > 0) mbarrier::arrive(shared.factors_ready);
      float2 repeats[8];
#pragma unroll
      for (int eight = 0; eight < 8; ++eight)
        repeats[eight] = shared.repeats[pipeline.stage][eight * 4 + lane_index() % 4];
      wgmma::wait<0>();
      registers::fence(dots);

      u32 pairs[16];
      to_factors(pairs, dots, repeats, terms, params.scale * LOG2_E);
#pragma unroll
      for (u32& pair : pairs) registers::pin(pair);
      mbarrier::wait(shared.factors_taken, factors_parity);
      store_factors(pairs, shared, warp);
      if (tile == task.tiles - 1) {
        copy::fence_async_proxy();
        mbarrier::arrive(shared.factors_ready);
      }
    }
  }
}
