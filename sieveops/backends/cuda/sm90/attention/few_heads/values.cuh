// The value warps: each sums 64 dimensions of every tile's values, read transposed from the raw records.
#pragma once
#include "sm90/attention/few_heads/widener.cuh"

constexpr int SLICE_PIECES = PIECES / VALUE_WARPS;
using WeightFragments = u32[KEY_STEPS][4];

INLINE u32 multiply_add_pairs(u32 pair, u32 factors, u32 addends = 0x80008000u) {
  if constexpr (OPERAND == codec::FP16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  return pair;
}

// One dimension of the two keys in a word, widened.
template <int DIM>
INLINE u32 widened(u32 word) {
  return codec::e4m3_bits_as_bf16(word, 0, codec::select_bytes(DIM, DIM + 2));
}

// A slice of a tile's fp8 values. The scales go into the weights, so the values are only widened: to bf16, because a
// weight needs its range.
struct Fp8Values {
  u32 words[KEY_GROUPS][4];  // each holds two adjacent dimensions of two keys
  const OwnKeys<u16> (*terms)[4];
  OwnKeys<u16> leading;

  INLINE Fp8Values(const Shared& shared, int stage, int slice)
      : terms(shared.weights[stage].scales[slice * SLICE_DIM / SCALE_DIM]) {
    *reinterpret_cast<uint4*>(&leading) = memory::load_shared(shared_address(terms[0] + lane_index() % 4));
    const u32 first = shared_address(shared.tiles[stage]) +
                      place_in_stage(lane_index() % 8, slice * SLICE_DIM + lane_index() / 8 * 16);
#pragma unroll
    for (int group = 0; group < KEY_GROUPS; ++group)
      matrix::load_transposed(words[group], first + group * 8 * ROW_BYTES);
  }

  INLINE void add(WeightFragments& weights, u32 flags, float (&sums)[32]) const {
    const auto pair = [](const OwnKeys<u16>& term, int i) { return reinterpret_cast<const u32*>(term.of)[i / 2]; };
    if (SCALE_TERMS > 1 && flags & LONG_SCALES) {
      const OwnKeys<u16> trailing = terms[SCALE_TERMS - 1][lane_index() % 4];
#pragma unroll
      for (int i = 0; i < 4 * KEY_STEPS; ++i) {
        u32& weight = weights[i / 4][i % 4];
        weight = multiply_add_pairs(weight, pair(leading, i), multiply_add_pairs(weight, pair(trailing, i)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * KEY_STEPS; ++i)
        weights[i / 4][i % 4] = multiply_add_pairs(weights[i / 4][i % 4], pair(leading, i));
    }
#pragma unroll
    for (int i = 0; i < 4 * KEY_STEPS; ++i) {
      const u32 early = words[i / 4 * 2][i % 4], late = words[i / 4 * 2 + 1][i % 4];
      matrix::mma<OPERAND>(sums + i % 4 * 8, weights[i / 4], widened<0>(early), widened<0>(late));
      matrix::mma<OPERAND>(sums + i % 4 * 8 + 4, weights[i / 4], widened<1>(early), widened<1>(late));
    }
  }
};

// The same for 16-bit values.
struct PlainValues {
  u32 words[KEY_STEPS][4][4];

  INLINE PlainValues(const Shared& shared, int stage, int slice) {
    const u32 line = shared_address(shared.tiles[stage]) + PLAIN_ORIGIN + slice * 2 * SLICE_DIM;
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      int key = step * 16 + lane_index() % 16;
      if constexpr (QUANTIZED) {
        // The row of an unseen key holds stale bytes, perhaps NaN, so a seen key stands in for it, with weight 0.
        const int seen = shared.barriers[stage].seen;
        if (!(seen >> key & 1)) key = __clz(seen) % 32 ^ 31;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        matrix::load_transposed(words[step][i], line + place_in_stage(key, i * 32 + lane_index() / 16 * 16));
    }
  }

  INLINE void add(const WeightFragments& weights, u32, float (&sums)[32]) const {
#pragma unroll
    for (int i = 0; i < 4 * KEY_STEPS; ++i) {
      const u32(&values)[4] = words[i / 4][i % 4];
      matrix::mma<OPERAND>(sums + i % 4 * 8, weights[i / 4], values[0], values[1]);
      matrix::mma<OPERAND>(sums + i % 4 * 8 + 4, weights[i / 4], values[2], values[3]);
    }
  }
};

// A warp's sums, relative to the highest of the score warps' references. Piece i is of heads `i % 2 * 8` onwards.
struct SliceSums {
  float4 pieces[SLICE_PIECES];
  float lacking, top;  // two factors, whose product may overflow
};

template <class Values, bool FP8>
INLINE SliceSums sum_values(Shared& shared, PipelineState& pipeline, Widener& widener, int slice) {
  const int lane = lane_index();
  float sums[32] = {}, references[2] = {LOWEST, LOWEST};
  int top = LOWEST_TOP;
  for (u32 flags = 0; !(flags & ENDS_ROW); pipeline.advance()) {
    widener.widen_next(shared, slice);
    StageBarriers& barriers = shared.barriers[pipeline.stage];
    const TileWeights& tile = shared.weights[pipeline.stage];
    mbarrier::wait(barriers.weights_ready, pipeline.parity);
    const TileHeader header = tile.headers[lane / 4];
    flags = __shfl_sync(FULL_WARP, header.flags, 0);
    WeightFragments weights;
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      const uint4 words = memory::load_shared(shared_address(&tile.fragments[step][lane]));
      weights[step][0] = words.x, weights[step][1] = words.y, weights[step][2] = words.z, weights[step][3] = words.w;
    }
    const Values values(shared, pipeline.stage, slice);
    const int tile_top = FP8 ? header.top : LOWEST_TOP;
    const bool differs =
        header.references[0] != references[0] || header.references[1] != references[1] || tile_top != top;
    if (__any_sync(FULL_WARP, differs)) {
      const int raised_top = max(top, tile_top);
      float factors[2];
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        const float raised = fmaxf(references[head], header.references[head]);
        const float share = fast_exp2(header.references[head] - raised + (tile_top - raised_top));
        factors[head] = fast_exp2(references[head] - raised + (top - raised_top));
        references[head] = raised;
#pragma unroll
        for (int i = head; i < 4 * KEY_STEPS; i += 2)
          weights[i / 4][i % 4] = multiply_add_pairs(weights[i / 4][i % 4], codec::pack<OPERAND>(share, share));
      }
      rescale_by_head(sums, factors);
      top = raised_top;
    }
    if (flags & HAS_KEYS) values.add(weights, flags, sums);
    mbarrier::arrive(barriers.empty);
  }
  SliceSums result;
  result.lacking = FP8 ? power_of_two(EXPONENT_BIAS + 120 - SCALE_LIFT) : 1.0f;
  result.top = FP8 ? power_of_two(top) : 1.0f;
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) {
    const float* own = sums + i / 2 * 8 + i % 2 * 2;
    result.pieces[i] = FP8 ? float4{own[0], own[4], own[1], own[5]} : float4{own[0], own[1], own[4], own[5]};
  }
  return result;
}
