// Scores one tile of keys, held in registers, against a group's queries.
#pragma once
#include "sm90/hopper.cuh"
#include "sm90/logits/output.cuh"
#include "sm90/logits/staging.cuh"

constexpr int ROW_LANES = 4 / PASS_ROWS;  // the lanes of a quad that share a row's heads
constexpr int LANE_KEYS = PASS_ROWS;      // the logits that a lane holds after a pass

// A warp's 32 keys as two halves of 16, each the A operand of four steps along the dimension.
struct Keys {
  u32 halves[2][16];
  float scales[LANE_KEYS];
};

// Quad g sums keys g, g + 8, g + 16 and g + 24, and its lanes share them out.
INLINE int key_of_lane(int i) { return lane_index() / 4 + 8 * (lane_index() % ROW_LANES + i * ROW_LANES); }

INLINE void read_keys(Keys& keys, const Stage& stage) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32* const fragment = keys.halves[i / 4] + i % 4 * 4;
    const u32 address = shared_address(stage.keys) + i / 4 * 16 * ROW_BYTES + swizzled(lane % 16, i % 4 * 2 + lane / 16);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(address)
                 : "memory");
  }
#pragma unroll
  for (int i = 0; i < LANE_KEYS; ++i) keys.scales[i] = stage.scales[key_of_lane(i)];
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

// Hides a value's origin. Otherwise the compiler recomputes it inside the loop, where every instruction costs a cycle.
template <class T>
INLINE void keep(T& value) { asm volatile("" : "+r"(value)); }

INLINE void score_tile(const Params& params, const Step& step, const Keys& keys,
                       const u8 (&group)[PASSES][PASS_BYTES], const LaneRecord (&records)[4 * PASSES]) {
  const int lane_row = lane_index() % 4 / ROW_LANES, position = step.position + key_of_lane(0);
  const u32 seen = step.seen >> key_of_lane(0);
  u64 out = reinterpret_cast<u64>(params.out) + (step.row - params.first_row + lane_row) * params.out_stride +
            static_cast<u64>(position) * OUT_BYTES;
  u32 queries = matrix_descriptor(shared_address(group), 0, 0, Swizzle::bytes128);
  u32 record = shared_address(&records[lane_index() % 4]);
  int passes = ceil_div<u32>(step.rows, PASS_ROWS);
  u32 cells[LANE_KEYS];
#pragma unroll
  for (int i = 0; i < LANE_KEYS; ++i) cells[i] = MINUS_INFINITY;
#pragma unroll 1
  do {
    keep(queries), keep(record), keep(passes);
    float weights[16], sums[4];
    int length;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(weights[i]), "=f"(weights[i + 1]), "=f"(weights[i + 2]), "=f"(weights[i + 3])
                   : "r"(record + 4 * i)
                   : "memory");
    }
    asm volatile("ld.shared.s32 %0, [%1];" : "=r"(length) : "r"(record + 64) : "memory");
    // One accumulator leaves registers for four warpgroups an SM, which cover each other's waits.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float dots[32];
      start_dots(dots, keys.halves[half], queries);
      wgmma_wait<0>();
      weigh(sums + 2 * half, dots, weights);
    }
    sum_lanes(sums);
#pragma unroll
    for (int i = 0; i < LANE_KEYS; ++i) {
      const int ahead = 8 * ROW_LANES * i;
      if (seen >> ahead & 1) cells[i] = rounded(sums[i] * keys.scales[i]);
      store_cell(out + ahead * OUT_BYTES, cells[i], position + ahead < length);
    }
    out += PASS_ROWS * params.out_stride;
    queries += PASS_BYTES / 16;
    record += 4 * sizeof(LaneRecord);
  } while (--passes);
}
