// The score warps: each holds all the queries in registers, and turns every fourth tile into softmax weights.
#pragma once
#include "sm90/attention/few_heads/query.cuh"

constexpr int SCORES = TILE / 2;  // of a thread

// Lane i puts key i's scales where the fragments want them. `top` rises in steps of 16, so score warps mostly agree on
// it. Returns whether any has more bits than a bf16.
INLINE bool publish_scales(u32 tile, u32 seen, int& top, OwnKeys<float> (&exact)[SCALES][4], TileWeights& weights) {
  const int key = lane_index();
  float scales[SCALES], largest = 0.0f;
  const uint4 stored = memory::load_shared(tile + key * ROW_BYTES + (SCALES_APART ? RECORD_BYTES : FP8_DIM));
  const u32 words[] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
  for (int i = 0; i < SCALES; ++i) {
    scales[i] = SCALE_ELEMENT == codec::UE8M0 ? codec::ue8m0_to_float(words[i / 4] >> i % 4 * 8 & 0xff)
                                              : __uint_as_float(words[i % 4]);
    if (!(seen >> key & 1)) scales[i] = 0.0f;
    largest = fmaxf(largest, fabsf(scales[i]));
  }
  top = max(top, min(__reduce_max_sync(FULL_WARP, __float_as_int(largest) >> 23) + 16 & ~15, HIGHEST_TOP));
  const int owner = key / 2 % 4, place = key / 8 * 2 + key % 2;
  __syncwarp();  // every lane has read the last tile's scales
#pragma unroll
  for (int i = 0; i < SCALES; ++i) {
    const float scale = scales[i] * power_of_two(2 * EXPONENT_BIAS - top);
    const float lifted = scale * power_of_two(EXPONENT_BIAS + SCALE_LIFT);
    const u16 leading = __float_as_uint(lifted) >> 16;
    exact[i][owner].of[place] = scale;
    weights.scales[i][0][owner].of[place] = leading;
    if constexpr (SCALE_TERMS > 1)
      weights.scales[i][1][owner].of[place] = codec::pack_bf16(lifted - codec::bf16_to_float(leading), 0.0f);
  }
  __syncwarp();
  return SCALE_TERMS > 1 &&
         __any_sync(FULL_WARP, seen >> key & 1 && (stored.x | stored.y | stored.z | stored.w) & 0xffff);
}

INLINE void score_fp8_dims(const Query& query, u32 stage, const OwnKeys<float> (&scales)[SCALES][4],
                           float (&scores)[SCORES]) {
#pragma unroll
  for (int scale = 0; scale < SCALES; ++scale) {
    // Never taken. In one run of code ptxas would leave all the scaling for last, and spill the dots that await it.
    if (scale == (SCALES + 1) / 2 && !__reduce_or_sync(FULL_WARP, stage)) return;
    float dots[SCORES] = {};
#pragma unroll
    for (int dim = scale * SCALE_DIM; dim < (scale + 1) * SCALE_DIM; dim += 16) {
      u32 keys[4];
      matrix::load(keys, stage + place_in_stage(lane_index(), dim));
#pragma unroll
      for (int group = 0; group < KEY_GROUPS; ++group) {
        const uint2 wide = codec::e4m3_word_to_fp16(keys[group]);
        matrix::mma<codec::FP16>(dots + group * 4, query[dim / 16], wide.x, wide.y);
      }
    }
    const OwnKeys<float> own = scales[scale][lane_index() % 4];
#pragma unroll
    for (int i = 0; i < SCORES; ++i) scores[i] = fmaf(dots[i], own.of[i / 4 * 2 + i % 2], scores[i]);
  }
}

INLINE void score_plain_dims(const Query& query, const Shared& shared, u32 stage, float (&scores)[SCORES]) {
  const int key = lane_index() / 16 * 8 + lane_index() % 8, byte = lane_index() / 8 % 2 * 16;
#pragma unroll
  for (int dim = FP8_DIM; dim < KEY_DIM; dim += 16) {
    u32 words[4];
    if constexpr (QUANTIZED) load_query_step(shared, dim, words);
    else memcpy(words, query[dim / 16], sizeof(words));
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      u32 keys[4];
      const u32 line = stage + step * 16 * ROW_BYTES + PLAIN_ORIGIN + dim / 64 * 128;
      matrix::load(keys, line + place_in_stage(key, dim % 64 * 2 + byte));
      matrix::mma<OPERAND>(scores + step * 8, words, keys[0], keys[1]);
      matrix::mma<OPERAND>(scores + step * 8 + 4, words, keys[2], keys[3]);
    }
  }
}

// The softmax of one score warp's tiles, for a thread's two heads. References are whole numbers, so that the value
// warps can rescale weights exactly. bf16 has the range for steps so wide that score warps mostly agree, and nothing is
// rescaled.
struct ScorerSoftmax {
  static constexpr float STEP = OPERAND == codec::FP16 ? 1.0f : 16.0f;
  static constexpr float WEIGHT_LIFT = OPERAND == codec::FP16 ? 0x1p14f : 1.0f;

  float references[2] = {LOWEST, LOWEST};
  float totals[2] = {}, rounded_totals[4] = {};
  float maxima[2] = {-infinity(), -infinity()};

  INLINE void weigh(float (&scores)[SCORES], uint4 (&fragments)[KEY_STEPS][32]) {
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) maxima[i / 2 % 2] = fmaxf(maxima[i / 2 % 2], fmaxf(scores[i], scores[i + 1]));
    if (__any_sync(FULL_WARP, maxima[0] - references[0] >= STEP || maxima[1] - references[1] >= STEP)) {
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        const float raised = fmaxf(floorf(warp::quad_max(maxima[head]) / STEP) * STEP, references[head]);
        const float factor = fast_exp2(references[head] - raised);
        totals[head] *= factor;
        rounded_totals[2 * head] *= factor;
        references[head] = raised;
      }
    }
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float first = fast_exp2(scores[step * 8 + 2 * i] - references[i % 2]);
        const float second = fast_exp2(scores[step * 8 + 2 * i + 1] - references[i % 2]);
        totals[i % 2] += first + second;
        pairs[i] = codec::pack<OPERAND>(first * WEIGHT_LIFT, second * WEIGHT_LIFT);
      }
      fragments[step][lane_index()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      constexpr u32 ONES = OPERAND == codec::FP16 ? 0x3c003c00 : 0x3f803f80;
      matrix::mma<OPERAND>(rounded_totals, pairs, ONES, ONES);
    }
  }

  INLINE void summarize(Summary (&summaries)[HEADS]) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const Summary summary = {references[head], warp::quad_sum(totals[head]), rounded_totals[2 * head],
                               warp::quad_max(maxima[head])};
      if (lane_index() % 4 == 0) summaries[head * 8 + lane_index() / 4] = summary;
    }
  }
};

// `pipeline` is at the row's first tile.
INLINE void score_tiles(const Params& params, const Query& query, int tiles, PipelineState pipeline, Shared& shared,
                        int scorer) {
  const int lane = lane_index();
  ScorerSoftmax softmax;
  int top = LOWEST_TOP;
  pipeline.advance(scorer);
  for (int tile = scorer; tile < tiles; tile += SCORE_WARPS, pipeline.advance(SCORE_WARPS)) {
    StageBarriers& barriers = shared.barriers[pipeline.stage];
    TileWeights& weights = shared.weights[pipeline.stage];
    // A parity tells only two rounds apart, and the stage's last round was another score warp's.
    if constexpr (STAGES % SCORE_WARPS || SPLIT_STAGES % SCORE_WARPS)
      mbarrier::wait(barriers.empty, pipeline.parity ^ 1);
    mbarrier::wait(barriers.full, pipeline.parity);
    const u32 seen = barriers.seen;
    u32 flags = tile == tiles - 1 ? ENDS_ROW : 0;
    if (seen) {
      flags |= HAS_KEYS;
      const u32 stage = shared_address(shared.tiles[pipeline.stage]);
      float scores[SCORES] = {};
      if constexpr (QUANTIZED) {
        if (publish_scales(stage, seen, top, shared.scales[scorer], weights)) flags |= LONG_SCALES;
        score_fp8_dims(query, stage, shared.scales[scorer], scores);
        const float* unscales = shared.query_unscales + lane / 4;
        rescale_by_head(scores, {unscales[0] * power_of_two(top), unscales[8] * power_of_two(top)});
      }
      score_plain_dims(query, shared, stage, scores);
#pragma unroll
      for (int i = 0; i < SCORES; ++i) scores[i] = __fmul_rn(scores[i], params.scale_log2);
      if (seen != FULL_WARP) {
        const u32 own = seen >> lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < SCORES; ++i)
          if (!(own >> (i / 4 * 8 + i % 2) & 1)) scores[i] = -infinity();
      }
      softmax.weigh(scores, weights.fragments);
    }
    if (lane % 4 == 0) weights.headers[lane / 4] = {{softmax.references[0], softmax.references[1]}, top, flags};
    mbarrier::arrive(barriers.weights_ready);
  }
  softmax.summarize(shared.scorer_summaries[scorer]);
}
