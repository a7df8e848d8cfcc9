// The value warps: each sums 64 dimensions of every tile's values, read transposed from the raw records.
#pragma once
#include "sm90/attention/few_heads/layout.cuh"

constexpr int SLICE_PIECES = PIECES / SLICES;
using WeightFragments = u32[KEY_STEPS][4];

INLINE u32 multiply_add_pairs(u32 pair, u32 factors, u32 addends = 0x80008000u) {
  if constexpr (CACHE == Format::fp16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  return pair;
}

// The scales go into the weights, so the values are only widened: to bf16, because a weight needs its range.
INLINE void add_fp8_values(const TileWeights& tile, WeightFragments& weights, u32 rows, int slice, float (&sums)[32]) {
  const auto& terms = tile.scales[slice * SLICE_DIM / SCALE_DIM];
  const OwnKeys<u16> leading = terms[0][lane_index() % 4], trailing = terms[SCALE_TERMS - 1][lane_index() % 4];
#pragma unroll
  for (int step = 0; step < KEY_STEPS; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](const OwnKeys<u16>& term) { return reinterpret_cast<const u32*>(term.of)[step * 2 + i / 2]; };
      u32& weight = weights[step][i];
      if constexpr (SCALE_TERMS == 1) weight = multiply_add_pairs(weight, pair(leading));
      else weight = multiply_add_pairs(weight, pair(leading), multiply_add_pairs(weight, pair(trailing)));
    }
    // A transposed word holds two adjacent dimensions of two keys. Even and odd dimensions get an MMA each.
    u32 early[4], late[4];
    load_matrices_transposed(early, rows + (step * 16 + lane_index() % 8) * ROW_BYTES + slice * SLICE_DIM);
    load_matrices_transposed(late, rows + (step * 16 + 8 + lane_index() % 8) * ROW_BYTES + slice * SLICE_DIM);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      mma(sums + i * 8, weights[step], e4m3_bits_as_bf16<0, 2>(early[i]), e4m3_bits_as_bf16<0, 2>(late[i]));
      mma(sums + i * 8 + 4, weights[step], e4m3_bits_as_bf16<1, 3>(early[i]), e4m3_bits_as_bf16<1, 3>(late[i]));
    }
  }
}

// Beside fp8 values the row of an unseen key holds stale bytes, perhaps NaN, so a seen key stands in for it.
INLINE void add_plain_values(const StageBarriers& barriers, const WeightFragments& weights, u32 stage, int slice, float (&sums)[32]) {
  const u32 seen = QUANTIZED ? seen_keys(barriers) : WHOLE_TILE, line = stage + PLAIN_OFFSET + slice * 2 * SLICE_DIM;
#pragma unroll
  for (int step = 0; step < KEY_STEPS; ++step) {
    u32 key = step * 16 + threadIdx.x % 16;
    if (QUANTIZED && !(seen >> key & 1)) key = 31 - __clz(static_cast<int>(seen));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 values[4];
      load_matrices_transposed(values, line + place_in_stage(key, i * 32 + lane_index() / 16 * 16));
      mma(sums + i * 8, weights[step], values[0], values[1]);
      mma(sums + i * 8 + 4, weights[step], values[2], values[3]);
    }
  }
}

// Leaves the sums relative to the highest of the scorers' references. Piece i is of heads `i % 2 * 8` onwards.
template <bool FP8>
INLINE void sum_values(Shared& shared, Ring<STAGES>& ring, int slice, float4 (&pieces)[SLICE_PIECES]) {
  const int lane = lane_index();
  float sums[32] = {}, references[2] = {LOWEST, LOWEST};
  int top = LOWEST_TOP, stamp = 8;
  for (u32 flags = 0; !(flags & ENDS_ROW); ring.advance()) {
    StageBarriers& barriers = shared.barriers[ring.stage];
    const TileWeights& tile = shared.weights[ring.stage];
    wait_on(barriers.weighted, ring.parity);
    STAMP(stamp); ++stamp;
    const TileHeader header = tile.headers[lane / 4];
    flags = __shfl_sync(FULL_WARP, header.flags, 0);
    WeightFragments weights;
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      const uint4 words = load_shared_chunk(shared_address(&tile.fragments[step][lane]));
      weights[step][0] = words.x, weights[step][1] = words.y, weights[step][2] = words.z, weights[step][3] = words.w;
    }
    const int tile_top = FP8 ? header.top : LOWEST_TOP;
    if (__any_sync(FULL_WARP, header.references[0] != references[0] || header.references[1] != references[1] || tile_top != top)) {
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
          weights[i / 4][i % 4] = multiply_add_pairs(weights[i / 4][i % 4], pack_elements(share, share));
      }
      rescale_by_head(sums, factors);
      top = raised_top;
    }
    if (flags & HAS_KEYS) {
      const u32 stage = shared_address(shared.tiles[ring.stage]);
      if constexpr (FP8) add_fp8_values(tile, weights, stage + lane / 8 * 16, slice, sums);
      else add_plain_values(barriers, weights, stage, slice, sums);
    }
    warp_arrive(barriers.drained);
    STAMP(stamp); ++stamp;
  }
  if constexpr (FP8) {
#pragma unroll
    for (float& sum : sums) sum = sum * power_of_two(EXPONENT_BIAS + 120 - SCALE_LIFT) * power_of_two(top);
  }
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) {
    const float* own = sums + i / 2 * 8 + i % 2 * 2;
    pieces[i] = FP8 ? float4{own[0], own[4], own[1], own[5]} : float4{own[0], own[1], own[4], own[5]};
  }
}
