// The few-heads kernel's roles, and the shared memory through which they hand tiles on.
#pragma once
#include "sm90/attention/fragments.cuh"
#include "sm90/attention/softmax.cuh"

#ifdef STAMPS
#define STAMP(n) if (lane_index() == 0 && blockIdx.x == STAMP_BLOCK && (n) < 64) reinterpret_cast<volatile u32*>(STAMPS)[threadIdx.x / 32 * 64 + (n)] = clock();
#else
#define STAMP(n)
#endif

constexpr int HEADS = 16;
constexpr int SCORERS = 4, SLICES = 8, LOADERS = 4;  // warps, in this order
constexpr int THREADS = (SCORERS + SLICES + LOADERS) * 32;
constexpr int MATH_THREADS = (SCORERS + SLICES) * 32;
constexpr int QUERY_BARRIER = 1, SUMMARY_BARRIER = 2;

constexpr int SLICE_DIM = VALUE_DIM / SLICES;
constexpr int KEY_GROUPS = TILE / 8;
constexpr int KEY_STEPS = TILE / 16;
constexpr u32 WHOLE_TILE = FULL_WARP >> (32 - TILE);
constexpr int ROW_BYTES = RECORD_BYTES | 16;  // an odd number of 16 bytes keeps ldmatrix free of bank conflicts
constexpr int QUERY_ROW_BYTES = 2 * KEY_DIM + 16;

constexpr int FP8_DIM = CACHE == Format::fp8_v4 ? V4_FP8_DIM : QUANTIZED ? VALUE_DIM : 0;
constexpr int SCALE_DIM = CACHE == Format::fp8_v4 ? 64 : 128;  // dimensions that share a scale
constexpr int SCALES = QUANTIZED ? FP8_DIM / SCALE_DIM : 1;
constexpr int SCALE_TERMS = CACHE == Format::fp8_mla ? 2 : 1;  // bf16 terms that add up to a scale
// Where dimension 0 would lie in a record, were all dimensions 16 bits wide like those after the fp8 ones.
constexpr u32 PLAIN_OFFSET = static_cast<u32>(CACHE == Format::fp8_mla ? ROPE_OFFSET - 2 * FP8_DIM : -FP8_DIM);

constexpr float LOWEST = -3e38f;  // finite, so that a masked score minus it is not NaN
constexpr int EXPONENT_BIAS = 127;
constexpr int LOWEST_TOP = 16, HIGHEST_TOP = 240;
constexpr int SCALE_LIFT = 104;  // what the scales make up of the 2^120 that widened values lack

// What a thread's two heads' weights are relative to: they are exp2(score - reference), and the scales are divided by
// the power of two whose biased exponent is `top`.
struct alignas(16) TileHeader {
  float references[2];
  int top;
  u32 seen;
};

// The keys of a tile that one lane of a quad has in its fragments.
template <class T>
struct alignas(sizeof(T) * TILE / 4) OwnKeys {
  T of[TILE / 4];
};

struct TileWeights {
  uint4 fragments[KEY_STEPS][32];
  TileHeader headers[HEADS / 2];
  OwnKeys<u16> scales[SCALES][SCALE_TERMS][4];
};

// One head's softmax over some keys. The output is divided by the sum of the weights as they were rounded.
struct alignas(16) Summary {
  float reference, total, rounded_total, max;
};

// A piece is what one warp sends at once: 8 heads by 16 dimensions.
constexpr int PIECES = HEADS * VALUE_DIM / (32 * 4);
constexpr int MOST_SPLITS = 16;

struct Inbox {
  float4 pieces[PIECES + MOST_SPLITS - 1][32];
  Summary summaries[MOST_SPLITS][HEADS];
};

struct StageBarriers {
  u64 filled, weighted, drained;
  alignas(4) u8 seen[LOADERS];  // a bit for each of a loader's keys
};

constexpr int STAGE_BYTES = TILE * ROW_BYTES;
constexpr int STAGES = (SHARED_BYTES - 5120) / (STAGE_BYTES + sizeof(TileWeights) + sizeof(StageBarriers));
// The stages after these also hold the queries at the start, and the inbox at the end.
constexpr int PRIVATE_STAGES = STAGES - ceil_div<int>(sizeof(Inbox), STAGE_BYTES);

struct Shared {
  alignas(128) u8 tiles[STAGES][STAGE_BYTES];
  TileWeights weights[STAGES];
  StageBarriers barriers[STAGES];
  OwnKeys<float> scales[SCORERS][SCALES][4];
  Summary summaries[SCORERS][HEADS];
  float query_unscales[HEADS];
  u64 query_read, delivered;
  int num_tiles;

  INLINE u8* query() { return tiles[PRIVATE_STAGES]; }
  INLINE Inbox& inbox() { return *reinterpret_cast<Inbox*>(tiles[PRIVATE_STAGES]); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= SCORERS);

INLINE float power_of_two(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

INLINE void warp_arrive(u64& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier_arrive(shared_address(&barrier));
}

template <bool FP16 = CACHE == Format::fp16>
INLINE void mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, " \
      "{%8, %9}, {%0, %1, %2, %3};"                                                                      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (FP16) MMA("f16");
  else MMA("bf16");
#undef MMA
}
