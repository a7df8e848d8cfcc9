// Scores one tile of keys, held in registers, against a group's queries.
#pragma once
#include "include/matrix.cuh"
#include "include/registers.cuh"
#include "include/wgmma.cuh"
#include "sm90/logits/fp4_keys.cuh"
#include "sm90/logits/output.cuh"
#include "sm90/logits/staging.cuh"

constexpr int ROW_LANES = 4 / PASS_ROWS;                   // the lanes of a quad that share a row's heads
constexpr int LANE_KEYS = PASS_ROWS;                       // the logits that a lane holds after a pass
enum : bool { SUMS_BY_EIGHTS = FP4_KEYS && HEADS == 32 };  // as single_row.cuh must

// A warp's 32 keys as two halves of 16, each the A operand of four steps along the dimension.
struct KeyFragments {
  u32 halves[2][16];
  float scales[LANE_KEYS];
  u32 group_scales;  // of key `lane`, if those are ue8m0
  float quad_scale;  // of the FP4 key that this lane would get if its whole quad shared a row
};

// Quad g sums keys g, g + 8, g + 16 and g + 24, and its lanes share them out.
INLINE int key_of_lane(int i) { return lane_index() / 4 + 8 * (lane_index() % ROW_LANES + i * ROW_LANES); }

template <int BYTES>
INLINE void read_e4m3_keys(KeyFragments& keys, const StageOf<BYTES>& stage) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32* const fragment = keys.halves[i / 4] + i % 4 * 4;
    const u32 address =
        shared_address(stage.keys) + i / 4 * 16 * ROW_BYTES + swizzled(lane % 16, i % 4 * 2 + lane / 16);
    matrix::load(fragment, address);
  }
#pragma unroll
  for (int i = 0; i < LANE_KEYS; ++i) keys.scales[i] = stage.scales[key_of_lane(i)];
  if constexpr (SCALE_ELEMENT == codec::UE8M0) keys.group_scales = __float_as_uint(stage.scales[lane]);
}

template <int BYTES>
INLINE void read_keys(KeyFragments& keys, const StageOf<BYTES>& stage) {
  if constexpr (FP4_KEYS) {
    keys.quad_scale = widen_fp4_keys(keys.halves, stage.keys, stage.scales);
#pragma unroll
    for (int i = 0; i < LANE_KEYS; ++i) {
      const int owner = registers::fresh_lane_index() % ROW_LANES + i * ROW_LANES;
      keys.scales[i] = __shfl_sync(FULL_WARP, keys.quad_scale, owner, 4);
    }
  } else {
    read_e4m3_keys(keys, stage);
  }
}

// `queries` is the low half of a matrix descriptor.
template <bool ADDS>
INLINE void start_step(float (&dots)[32], const u32 (&half)[16], u32 queries, int step) {
  const u32 layout = wgmma::descriptor(0, 0, 8 * ROW_BYTES, wgmma::Swizzle::bytes128) >> 32;
  wgmma::m64n64k32_e4m3<ADDS>(dots, half + 4 * step, queries + 2 * step, layout);
}

INLINE void start_multiplying(float (&dots)[32], const KeyFragments& keys, int half, u32 queries) {
  wgmma::fence();
  start_step<false>(dots, keys.halves[half], queries, 0);
#pragma unroll
  for (int step = 1; step < STEPS; ++step) start_step<true>(dots, keys.halves[half], queries, step);
  wgmma::commit();
}

INLINE void multiply(float (&dots)[32], const KeyFragments& keys, int half, u32 queries) {
  start_multiplying(dots, keys, half, queries);
  wgmma::wait<0>();
}

// The same with `step_factors` in between, of which each lane has one key's.
INLINE void multiply_by_groups(float (&dots)[32], const KeyFragments& keys, int half, u32 queries, u32 factors) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    wgmma::fence();
    if (step == 0) start_step<false>(dots, keys.halves[half], queries, step);
    else start_step<true>(dots, keys.halves[half], queries, step);
    wgmma::commit();
    wgmma::wait<0>();
    registers::fence(dots);
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const u32 own = __shfl_sync(FULL_WARP, factors, half * 16 + key * 8 + registers::fresh_lane_index() / 4);
      const float factor = codec::ue8m0_to_float(exponent_of(own, step));
#pragma unroll
      for (int i = 2 * key; i < 32; i += 4) dots[i] *= factor, dots[i + 1] *= factor;
    }
    registers::fence(dots);
  }
}

// So many of a lane's heads, summed in order for its two keys.
template <int COUNT>
INLINE void weigh_in_order(float* pair, const float* dots, const float* weights) {
  pair[0] = pair[1] = 0;
#pragma unroll
  for (int i = 0; i < 2 * COUNT; ++i)
    pair[i / 2 % 2] = fmaf(weights[i / 4 * 2 + i % 2], relu(dots[i]), pair[i / 2 % 2]);
}

// A lane's 16 heads, summed for its two keys.
INLINE void weigh(float* sums, float (&dots)[32], const float (&weights)[16]) {
  registers::fence(dots);
  float pair[2], later[2];
  weigh_in_order<SUMS_BY_EIGHTS ? 8 : 16>(pair, dots, weights);
  if constexpr (SUMS_BY_EIGHTS) {
    weigh_in_order<8>(later, dots + 16, weights + 8);
    pair[0] += later[0], pair[1] += later[1];
  }
  registers::fence(pair);
  if constexpr (SUMS_BY_EIGHTS) __syncwarp();  // or ptxas starts the next product early, and spills
  sums[0] = pair[0];
  sums[1] = pair[1];
}

// Adds up the lanes that share a row. Each exchange halves the keys that a lane holds.
template <int LANES = ROW_LANES>
INLINE void sum_lanes(float (&sums)[4]) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < 2 / distance; ++i) {
      const float kept = upper ? sums[2 * i + 1] : sums[2 * i], sent = upper ? sums[2 * i] : sums[2 * i + 1];
      sums[i] = kept + __shfl_xor_sync(FULL_WARP, sent, distance);
    }
  }
}

INLINE void read_record(u32 record, float (&weights)[16], int& length) {
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(weights[i]), "=f"(weights[i + 1]), "=f"(weights[i + 2]), "=f"(weights[i + 3])
                 : "r"(record + 4 * i)
                 : "memory");
  }
  asm volatile("ld.shared.s32 %0, [%1];" : "=r"(length) : "r"(record + 64) : "memory");
}

// What a key's sum is multiplied by, from its word of `Stage::scales`.
template <bool BY_GROUPS>
INLINE float key_scale(float stored) {
  const u32 bits = __float_as_uint(stored), exponent = BY_GROUPS ? largest_exponent(bits) : bits & 0xff;
  return SCALE_ELEMENT == codec::UE8M0 ? codec::ue8m0_to_float(exponent) : stored;
}

template <bool BY_GROUPS>
INLINE void score_passes(const Params& params, const WarpTile& tile, const KeyFragments& keys,
                         const u8 (&group)[PASSES][PASS_BYTES], const LaneRecord (&records)[4 * PASSES]) {
  const int lane_row = lane_index() % 4 / ROW_LANES, position = tile.position + key_of_lane(0);
  const u32 seen = tile.seen >> key_of_lane(0);
  u64 out = reinterpret_cast<u64>(params.out) + (tile.row - params.first_row + lane_row) * params.out_stride +
            static_cast<u64>(position) * OUT_BYTES;
  u32 queries = wgmma::descriptor(shared_address(group), 0, 0, wgmma::Swizzle::bytes128);
  u32 record = shared_address(&records[lane_index() % 4]);
  int passes = ceil_div<u32>(tile.rows, PASS_ROWS);
  const u32 factors = BY_GROUPS ? step_factors(keys.group_scales) : 0;
  u32 cells[LANE_KEYS];
  float scales[LANE_KEYS];
#pragma unroll
  for (int i = 0; i < LANE_KEYS; ++i) {
    scales[i] = key_scale<BY_GROUPS>(keys.scales[i]);
    cells[i] = MINUS_INFINITY;
  }
#pragma unroll 1
  do {
    // Otherwise the compiler recomputes these inside the loop, where every instruction costs a cycle.
    registers::pin(queries), registers::pin(record), registers::pin(passes);
    float weights[16], sums[4];
    int length;
    if constexpr (!BY_GROUPS) read_record(record, weights, length);
    // One accumulator leaves registers for four warpgroups an SM, which cover each other's waits.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float dots[32];
      if constexpr (BY_GROUPS) {
        multiply_by_groups(dots, keys, half, queries, factors);
        read_record(record, weights, length);
      } else {
        multiply(dots, keys, half, queries);
      }
      weigh(sums + 2 * half, dots, weights);
    }
    sum_lanes(sums);
#pragma unroll
    for (int i = 0; i < LANE_KEYS; ++i) {
      const int ahead = 8 * ROW_LANES * i;
      if (seen >> ahead & 1) cells[i] = rounded(sums[i] * scales[i]);
      store_cell(out + ahead * OUT_BYTES, cells[i], position + ahead < length);
    }
    out += PASS_ROWS * params.out_stride;
    queries += PASS_BYTES / 16;
    record += 4 * sizeof(LaneRecord);
  } while (--passes);
}

// Whether any key of a warpgroup's tile has unequal ue8m0 scales. The whole warpgroup calls it.
INLINE bool has_mixed_scales(const WarpTile& tile, const KeyFragments& keys) {
  const u32 thread = registers::fresh_thread_index();
  const bool is_mixed = tile.seen >> thread % 32 & 1 && differ(keys.group_scales);
  return __any_sync(FULL_WARP, block::sync_or(1 + thread / 128, 128, is_mixed));
}

// A whole warpgroup calls it.
INLINE void score_tile(const Params& params, const WarpTile& tile, const KeyFragments& keys,
                       const u8 (&group)[PASSES][PASS_BYTES], const LaneRecord (&records)[4 * PASSES]) {
  if constexpr (SCALE_ELEMENT == codec::UE8M0) {
    if (UNLIKELY(has_mixed_scales(tile, keys))) return score_passes<true>(params, tile, keys, group, records);
  }
  score_passes<false>(params, tile, keys, group, records);
}
