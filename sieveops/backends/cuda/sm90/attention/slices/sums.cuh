// One warp's softmax over its team's tiles, and its slice of the sums, for all the block's heads.
#pragma once
#include "sm90/attention/slices/tiles.cuh"

struct RunningSums {
  using Weights = u32[HEAD_TILES][KEY_STEPS][4];

  Softmax softmax[HEAD_TILES];
  float sums[HEAD_TILES][SLICE_DIM / 2] = {};

  // `seen` has a bit for each key. The others' rows hold zeros.
  INLINE void add_tile(Scores& scores, u32 values, u32 seen, float scale_log2) {
    Weights weights;
#pragma unroll
    for (int heads = 0; heads < HEAD_TILES; ++heads) weigh(heads, scores[heads], seen, scale_log2, weights[heads]);
    add_values(values, weights);
  }

  INLINE void write(Part (&parts)[HEADS]) const {
#pragma unroll
    for (int octet = 0; octet < HEADS / 8; ++octet) {
      Part& part = parts[octet * 8 + lane_index() / 4];
      const float* const own = sums[octet / 2] + octet % 2 * 2;
      float2* const pairs = reinterpret_cast<float2*>(part.sums) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < SLICE_DIM / 2; i += 4) pairs[i] = {own[i], own[i + 1]};
      const HeadSummary summary = softmax[octet / 2].summary(octet % 2);
      if (lane_index() % 4 == 0) part.summary = summary;
    }
  }

 private:
  INLINE void weigh(int heads, float (&scores)[TILE / 2], u32 seen, float scale_log2, u32 (&weights)[KEY_STEPS][4]) {
#pragma unroll
    for (float& each : scores) each = __fmul_rn(each, scale_log2);
    if (seen != FULL_WARP) {
      const u32 own = seen >> lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i)
        if (!(own >> (i / 4 * 8 + i % 2) & 1)) scores[i] = -infinity();
    }
    float factors[2];
    if (softmax[heads].raise(scores, factors)) rescale_by_head(sums[heads], factors);
    softmax[heads].to_weights(scores);
#pragma unroll
    for (int i = 0; i < 4 * KEY_STEPS; ++i)
      weights[i / 4][i % 4] = codec::pack<OPERAND>(scores[2 * i], scores[2 * i + 1]);
  }

  INLINE void add_values(u32 values, const Weights& weights) {
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
#pragma unroll
      for (int dim = 0; dim < SLICE_DIM; dim += 16) {
        u32 words[4];
        matrix::load_transposed(words, square_at(values, step, dim));
#pragma unroll
        for (int heads = 0; heads < HEAD_TILES; ++heads)
          multiply_squares(sums[heads] + dim / 2, weights[heads][step], words);
      }
    }
  }
};
