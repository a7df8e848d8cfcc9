// One warp's share of the dimensions in the few-heads kernel: its part of the queries and of the output, in registers.
// Keys are read from their raw records, once as rows for the scores and once transposed for the values.
#pragma once
#include "sm90/attention/fragments.cuh"
#include "sm90/attention/softmax.cuh"

constexpr int KEY_GROUPS = TILE / 8;
constexpr int SCORES = TILE / 2;  // of a thread

// A tile in shared memory, as one lane reads it.
struct TileView {
  u32 rows[KEY_GROUPS];  // for ldmatrix: key `lane % 8` of each group, 16 bytes on for every 8 lanes
  u32 own_record;        // of key `lane`
  bool own_is_seen;
};

template <bool FP16>
INLINE void mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "      \
      "{%8, %9}, {%0, %1, %2, %3};"                                                                           \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (FP16) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// DIMS dimensions of 16-bit keys, starting at dimension `dim`, which lies `offset` bytes into a record.
template <int DIMS>
struct PlainSlice {
  static constexpr bool FP16 = CACHE == Format::fp16;
  static constexpr int WORDS = DIMS == 16 ? 2 : 4;  // of one ldmatrix
  u32 query[DIMS / 16][4];
  float sums[DIMS / 2] = {};
  int dim, offset;

  INLINE PlainSlice(const Params& params, const Work& work, int dim, int offset) : dim(dim), offset(offset) {
#pragma unroll
    for (int i = 0; i < DIMS / 4; ++i) {
      const u16* run = query_at(params, work.row, work.first_head + i % 2 * 8 + lane_index() / 4, dim + i / 16 * 64);
      query[i / 4][i % 4] = reinterpret_cast<const u32*>(run)[i % 16 / 2 * 4 + lane_index() % 4];
    }
  }

  INLINE void add_scores(const TileView& tile, float (&scores)[SCORES]) {
#pragma unroll
    for (int step = 0; step < DIMS / 16; step += WORDS / 2)
#pragma unroll
      for (int group = 0; group < KEY_GROUPS; ++group) {
        u32 keys[WORDS];
        load_matrices(keys, tile.rows[group] + offset + step * 32);
#pragma unroll
        for (int i = 0; i < WORDS / 2; ++i) mma<FP16>(scores + group * 4, query[step + i], keys[2 * i], keys[2 * i + 1]);
      }
  }

  INLINE void rescale(const float (&factors)[2]) { rescale_by_head(sums, factors); }

  INLINE void add_values(const TileView& tile, const float (&weights)[SCORES]) {
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step) {
      u32 packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) packed[i] = pack_elements(weights[step * 8 + 2 * i], weights[step * 8 + 2 * i + 1]);
#pragma unroll
      for (int run = 0; run < DIMS / 32; ++run) {
        u32 early[4], late[4];
        load_matrices_transposed(early, tile.rows[2 * step] + offset + run * 64);
        load_matrices_transposed(late, tile.rows[2 * step + 1] + offset + run * 64);
#pragma unroll
        for (int i = 0; i < 4; ++i) mma<FP16>(sums + (run * 4 + i) * 4, packed, early[i], late[i]);
      }
    }
  }

  template <int STRIDE>
  INLINE void store(float (*heads)[STRIDE]) const {
#pragma unroll
    for (int i = 0; i < DIMS / 2; i += 2)
      *reinterpret_cast<float2*>(&heads[i / 2 % 2 * 8 + lane_index() / 4][dim + key_of_score(i)]) = {sums[i], sums[i + 1]};
  }
};

// DIMS dimensions of e4m3 keys that share one scale a key. The scale goes into the scores and the weights, so the
// keys themselves are only widened: to fp16 for the scores, which is one instruction a pair, and to bf16 for the
// values, because a weight times a scale needs bf16's range.
template <int DIMS>
struct ScaledSlice {
  // The widened values are 2^120 too small. Weights make up 2^LIFT of that, relative to the largest scale so far.
  static constexpr int LIFT = 80, BIAS = 127, SLACK = 16;
  u32 query[DIMS / 16][4];  // in fp16, scaled by a power of two to fit it
  float query_unscale[2];
  float sums[DIMS / 2] = {};
  float scales[KEY_GROUPS * 2];
  int top_exponent = BIAS - 40;
  int dim;

  static INLINE float power_of_two(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

  INLINE ScaledSlice(const Params& params, const Work& work, int dim) : dim(dim) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      // ldmatrix gives a lane four adjacent bytes of a key, so it takes four adjacent elements of the query.
      uint2 raw[DIMS / 16];
      u32 largest = 0;
#pragma unroll
      for (int step = 0; step < DIMS / 16; ++step) {
        const u16* run = query_at(params, work.row, work.first_head + head * 8 + lane_index() / 4, dim + step / 4 * 64);
        raw[step] = reinterpret_cast<const uint2*>(run)[step % 4 * 4 + lane_index() % 4];
        largest = __vmaxu2(largest, __vmaxu2(raw[step].x & 0x7f807f80u, raw[step].y & 0x7f807f80u));
      }
      const float magnitude = quad_max(__uint_as_float(max(largest << 16, largest & 0xffff0000u)));
      const int exponent = max(__float_as_int(magnitude) >> 23, 15);
      const float scale = power_of_two(2 * BIAS + 14 - exponent);
      query_unscale[head] = power_of_two(exponent - 14);
      const auto narrow = [scale](u32 pair) {
        return pack_fp16(bf16_to_float(pair) * scale, bf16_to_float(pair >> 16) * scale);
      };
#pragma unroll
      for (int step = 0; step < DIMS / 16; ++step) {
        query[step][head] = narrow(raw[step].x);
        query[step][head + 2] = narrow(raw[step].y);
      }
    }
  }

  INLINE void read_scales(const TileView& tile) {
    float scale;
    if constexpr (CACHE == Format::fp8_v4) {
      const u32 word = load_shared_word(tile.own_record + RECORD_BYTES + dim / 256 * 4);
      scale = ue8m0_to_float(word >> (dim / 64 % 4 * 8) & 0xff);
    } else {
      scale = __uint_as_float(load_shared_word(tile.own_record + MLA_SCALES_OFFSET + dim / 128 * 4));
    }
    if (!tile.own_is_seen) scale = 0.0f;
#pragma unroll
    for (int i = 0; i < KEY_GROUPS * 2; ++i) scales[i] = __shfl_sync(FULL_WARP, scale, key_of_score(i / 2 * 4 + i % 2));
    const int exponent = __float_as_int(scale) >> 23 & 0xff;
    if (__any_sync(FULL_WARP, exponent > top_exponent + SLACK)) {
      const int raised = __reduce_max_sync(FULL_WARP, exponent);
      const float factor = power_of_two(max(BIAS + top_exponent - raised, 0));
      rescale({factor, factor});
      top_exponent = raised;
    }
  }

  INLINE void add_scores(const TileView& tile, float (&scores)[SCORES]) {
    read_scales(tile);
    float dots[SCORES] = {};
#pragma unroll
    for (int run = 0; run < DIMS / 64; ++run)
#pragma unroll
      for (int group = 0; group < KEY_GROUPS; ++group) {
        u32 keys[4];
        load_matrices(keys, tile.rows[group] + dim + run * 64);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32 low, high;
          asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
              "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
              : "=r"(low), "=r"(high) : "r"(keys[i]));
          mma<true>(dots + group * 4, query[run * 4 + i], low, high);
        }
      }
#pragma unroll
    for (int i = 0; i < SCORES; ++i) scores[i] += dots[i] * query_unscale[i / 2 % 2] * scales[i / 4 * 2 + i % 2];
  }

  INLINE void rescale(const float (&factors)[2]) { rescale_by_head(sums, factors); }

  INLINE void add_values(const TileView& tile, const float (&weights)[SCORES]) {
    const float lift = power_of_two(2 * BIAS + LIFT - top_exponent);
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step) {
      u32 packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float *pair = weights + step * 8 + 2 * i, *scale = scales + step * 4 + i / 2 * 2;
        packed[i] = pack_bf16(pair[0] * (scale[0] * lift), pair[1] * (scale[1] * lift));
      }
#pragma unroll
      for (int run = 0; run < DIMS / 64; ++run) {
        // A transposed word holds two adjacent dimensions of two keys. Even and odd dimensions get a tile each.
        u32 early[4], late[4];
        load_matrices_transposed(early, tile.rows[2 * step] + dim + run * 64);
        load_matrices_transposed(late, tile.rows[2 * step + 1] + dim + run * 64);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* even = sums + (run * 4 + i) * 8;
          mma<false>(even, packed, e4m3_bits_as_bf16<0, 2>(early[i]), e4m3_bits_as_bf16<0, 2>(late[i]));
          mma<false>(even + 4, packed, e4m3_bits_as_bf16<1, 3>(early[i]), e4m3_bits_as_bf16<1, 3>(late[i]));
        }
      }
    }
  }

  template <int STRIDE>
  INLINE void store(float (*heads)[STRIDE]) const {
    const float rest = power_of_two(BIAS + 120 - LIFT), top = power_of_two(top_exponent);
#pragma unroll
    for (int i = 0; i < DIMS / 8; ++i) {
      const float* even = sums + i / 2 * 8 + i % 2 * 2;
      *reinterpret_cast<float4*>(&heads[i % 2 * 8 + lane_index() / 4][dim + i / 2 * 16 + lane_index() % 4 * 4]) = {
          even[0] * rest * top, even[4] * rest * top, even[1] * rest * top, even[5] * rest * top};
    }
  }
};

template <class First, class Second>
struct SlicePair {
  First first;
  Second second;

  INLINE void add_scores(const TileView& tile, float (&scores)[SCORES]) {
    first.add_scores(tile, scores);
    second.add_scores(tile, scores);
  }
  INLINE void rescale(const float (&factors)[2]) {
    first.rescale(factors);
    second.rescale(factors);
  }
  INLINE void add_values(const TileView& tile, const float (&weights)[SCORES]) {
    first.add_values(tile, weights);
    second.add_values(tile, weights);
  }
  template <int STRIDE>
  INLINE void store(float (*heads)[STRIDE]) const {
    first.store(heads);
    second.store(heads);
  }
};
