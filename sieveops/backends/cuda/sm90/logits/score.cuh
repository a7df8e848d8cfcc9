// Scores one tile of keys, held in registers, against a segment's queries.
#pragma once
#include "sm90/hopper.cuh"
#include "sm90/logits/staging.cuh"

constexpr int ROW_LANES = 4 / PASS_ROWS;  // the lanes of a quad that share a row's heads
constexpr int LANE_KEYS = PASS_ROWS;      // the logits that a lane holds after a pass
constexpr int OUT_BYTES = Output::OUTPUT == Output::fp32 ? 4 : 2;

// A warp's 32 keys as two halves of 16, each the A operand of four steps along the dimension.
struct Keys {
  u32 halves[2][16];
  float scales[LANE_KEYS];
};

// Quad g sums keys g, g + 8, g + 16 and g + 24, and its lanes share them out.
INLINE int key_of_lane(int i) { return lane_index() / 4 + 8 * (lane_index() % ROW_LANES + i * ROW_LANES); }

INLINE void read_keys(Keys& keys, const Shared& shared, int stage, int warp) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32* const fragment = keys.halves[i / 4] + i % 4 * 4;
    const u32 address = shared_address(shared.keys[stage][warp]) + i / 4 * 16 * ROW_BYTES +
                        swizzled(lane % 16, i % 4 * 2 + lane / 16);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(address)
                 : "memory");
  }
#pragma unroll
  for (int i = 0; i < LANE_KEYS; ++i) keys.scales[i] = shared.scales[stage][warp][key_of_lane(i)];
}

#define EIGHT(mode, d, i) \
  mode(d[i]), mode(d[i + 1]), mode(d[i + 2]), mode(d[i + 3]), mode(d[i + 4]), mode(d[i + 5]), mode(d[i + 6]), mode(d[i + 7])
#define WGMMA(mode, accumulate, d, a, b)                                                                           \
  asm volatile(                                                                                                    \
      "{\n.reg .b64 descriptor;\nmov.b64 descriptor, {%36, %37};\n"                                                \
      "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "                                                      \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, " \
      "%23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, descriptor, " accumulate ", 1, 1;\n}"   \
      : EIGHT(mode, d, 0), EIGHT(mode, d, 8), EIGHT(mode, d, 16), EIGHT(mode, d, 24)                               \
      : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"(b), "r"(layout))

// `queries` is the low half of a matrix descriptor: arithmetic on all 64 bits would leave the uniform registers.
INLINE void start_dots(float (&dots)[32], const u32 (&half)[16], u32 queries) {
  const u32 layout = matrix_descriptor(0, 0, 8 * ROW_BYTES, Swizzle::bytes128) >> 32;
  wgmma_fence();
  WGMMA("=f", "0", dots, half, queries);
#pragma unroll
  for (int step = 1; step < 4; ++step) WGMMA("+f", "1", dots, half + 4 * step, queries + 2 * step);
  wgmma_commit();
}

INLINE float relu(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
  return result;
}

// A lane's 16 heads, summed in order for its two keys.
INLINE void weigh(float* sums, float (&dots)[32], const float (&weights)[16]) {
  pin_registers(dots);
  float pair[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < 32; ++i) pair[i / 2 % 2] = fmaf(weights[i / 4 * 2 + i % 2], relu(dots[i]), pair[i / 2 % 2]);
  pin_registers(pair);
  sums[0] = pair[0];
  sums[1] = pair[1];
}

// Adds up the lanes that share a row. Each exchange halves the keys that a lane holds.
INLINE void sum_lanes(float (&sums)[4]) {
#pragma unroll
  for (int distance = 1; distance < ROW_LANES; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < 2 / distance; ++i) {
      const float kept = upper ? sums[2 * i + 1] : sums[2 * i], sent = upper ? sums[2 * i] : sums[2 * i + 1];
      sums[i] = kept + __shfl_xor_sync(FULL_WARP, sent, distance);
    }
  }
}

// A key that is not seen gives -inf. Any other logit saturates in fp16.
INLINE void store_logit(u8* address, float logit, bool is_seen) {
  if constexpr (Output::OUTPUT == Output::fp32) {
    *reinterpret_cast<float*>(address) = is_seen ? logit : -infinity();
  } else if constexpr (Output::OUTPUT == Output::bf16) {
    *reinterpret_cast<u16*>(address) = pack_bf16(is_seen ? logit : -infinity(), 0);
  } else {
    u16 bits;
    asm("cvt.rn.satfinite.f16.f32 %0, %1;" : "=h"(bits) : "f"(logit));
    *reinterpret_cast<u16*>(address) = is_seen ? bits : 0xfc00;
  }
}

INLINE void score_tile(const Params& params, const Shared& shared, const Step& step, Keys& keys) {
  const int lane_row = lane_index() % 4 / ROW_LANES, position = step.position + key_of_lane(0);
  const u32 seen = step.seen >> key_of_lane(0);
  u8* out = static_cast<u8*>(params.out) + ((step.row - params.first_row + lane_row) * params.out_stride + position) * OUT_BYTES;
  const u32 queries = matrix_descriptor(shared_address(shared.q), 0, 0, Swizzle::bytes128);
  const int passes = __shfl_sync(FULL_WARP, ceil_div<u32>(step.rows, PASS_ROWS), 0);
  float weights[16], sums[4];
  int length;
  auto read_weights = [&](int pass) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(shared.weights[pass])[4 * i + lane_index() % 4];
      weights[4 * i] = four.x, weights[4 * i + 1] = four.y, weights[4 * i + 2] = four.z, weights[4 * i + 3] = four.w;
    }
    length = shared.lengths[pass * PASS_ROWS + lane_row];
  };
  auto finish = [&] {
    sum_lanes(sums);
#pragma unroll
    for (int i = 0; i < LANE_KEYS; ++i) {
      const int ahead = 8 * ROW_LANES * i;
      if (position + ahead < length) store_logit(out + ahead * OUT_BYTES, sums[i] * keys.scales[i], seen >> ahead & 1);
    }
    out += PASS_ROWS * OUT_BYTES * params.out_stride;
  };
  auto at = [&](int pass) { return queries + pass * (PASS_BYTES / 16); };
#if MODE == 1
  float dots[32];
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    start_dots(dots, keys.halves[0], at(pass));
    read_weights(pass);
    wgmma_wait<0>();
    weigh(sums, dots, weights);
    start_dots(dots, keys.halves[1], at(pass));
    wgmma_wait<0>();
    weigh(sums + 2, dots, weights);
    finish();
  }
#elif MODE == 2
  float dots[2][32];
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    read_weights(pass);
    start_dots(dots[0], keys.halves[0], at(pass));
    start_dots(dots[1], keys.halves[1], at(pass));
    wgmma_wait<1>();
    weigh(sums, dots[0], weights);
    wgmma_wait<0>();
    weigh(sums + 2, dots[1], weights);
    finish();
  }
#else
  // One half's matrix product runs behind the other's weighing.
  float dots[2][32];
  start_dots(dots[0], keys.halves[0], at(0));
  wgmma_wait<0>();
#pragma unroll 1
  for (int pass = 0; pass + 1 < passes; ++pass) {
    read_weights(pass);
    start_dots(dots[1], keys.halves[1], at(pass));
    weigh(sums, dots[0], weights);
    wgmma_wait<0>();
    start_dots(dots[0], keys.halves[0], at(pass + 1));
    weigh(sums + 2, dots[1], weights);
    finish();
    wgmma_wait<0>();
  }
  read_weights(passes - 1);
  start_dots(dots[1], keys.halves[1], at(passes - 1));
  weigh(sums, dots[0], weights);
  wgmma_wait<0>();
  weigh(sums + 2, dots[1], weights);
  finish();
#endif
}
