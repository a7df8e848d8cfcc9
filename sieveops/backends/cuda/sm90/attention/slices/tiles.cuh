// The sliced kernel's sizes, and how its tiles lie in shared memory. `__init__.py` gives BLOCK_HEADS and TEAMS.
#pragma once
#include "sm90/attention/softmax.cuh"

constexpr int SLICE_DIM = 128, SLICES = VALUE_DIM / SLICE_DIM;  // a team has a warp for each
constexpr int WARPS = TEAMS * SLICES, THREADS = WARPS * 32;
constexpr int HEADS = BLOCK_HEADS, HEAD_TILES = HEADS / 16;
constexpr int TILE = 32, KEY_STEPS = TILE / 16;  // a lane looks up one key

// Queries and keys lie in rows of whole segments, within which their chunks of 16 bytes are swizzled.
constexpr int SEGMENT_DIM = TAIL_DIM, SEGMENTS = KEY_DIM / SEGMENT_DIM, SEGMENT_CHUNKS = SEGMENT_DIM / 8;
using Row = u16[KEY_DIM];
static_assert(!QUANTIZED && SEGMENTS * SEGMENT_DIM == KEY_DIM);

using Scores = float[HEAD_TILES][TILE / 2];  // a thread's

// A slice of one head's sums over some keys. Its size keeps the stores of a fragment's heads in different banks.
struct alignas(32) Part {
  float4 sums[SLICE_DIM / 4];
  HeadSummary summary;
};

// A team's two tiles, and at the row's end its results.
union Workspace {
  Row stages[2][TILE];
  Part parts[SLICES][HEADS];
};

// Where 16 bytes of a row lie: those at `dim`, a constant, and so many `chunks` further on in the same segment.
INLINE u32 place_in_rows(int row, int dim, int chunks) {
  const int chunk = dim % SEGMENT_DIM / 8 + chunks, swizzle = row % 8 / (8 / SEGMENT_CHUNKS);
  return row * sizeof(Row) + (chunk ^ swizzle) * 16 + dim / SEGMENT_DIM * SEGMENT_DIM * 2;
}

// A lane's row of a square of 16 rows by 16 dimensions, as queries and transposed values are read.
INLINE u32 square_at(u32 rows, int square, int dim, int chunks = 0) {
  return rows + square * 16 * sizeof(Row) + place_in_rows(lane_index() % 16, dim, chunks + lane_index() / 16);
}

// The same as keys are read.
INLINE u32 key_square_at(u32 rows, int square, int dim, int chunks = 0) {
  const int key = lane_index() / 16 * 8 + lane_index() % 8;
  return rows + square * 16 * sizeof(Row) + place_in_rows(key, dim, chunks + lane_index() / 8 % 2);
}

// sums[0:8] += a b.
INLINE void multiply_squares(float* sums, const u32 (&a)[4], const u32 (&b)[4]) {
  matrix::mma<OPERAND>(sums, a, b[0], b[1]);
  matrix::mma<OPERAND>(sums + 4, a, b[2], b[3]);
}

// Each lane has the record of one key, or null.
INLINE const u8* record_of(const u8* record, int key) {
  return reinterpret_cast<const u8*>(__shfl_sync(FULL_WARP, reinterpret_cast<u64>(record), key));
}
