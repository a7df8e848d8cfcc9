// How a team of one warp copies and scores a tile.
#pragma once
#include "sm90/attention/slices/tiles.cuh"

static_assert(SLICES == 1 && SEGMENT_DIM == 32 && SEGMENTS % 2 == 1);

struct Team {
  // The sums leave no registers to hold the queries in.
  struct Memory {
    Row queries[HEADS];
  };

  INLINE static u32 queries(Memory& memory, Workspace&) { return shared_address(memory.queries); }
  INLINE static void sync() { __syncwarp(); }
  INLINE void take_queries(u32, int) {}

  // Eight lanes copy each whole line of a record, and four its other segment: the first, if the record begins in the
  // middle of a line, or else the last. That makes the fewest requests to L2.
  INLINE static void copy_tile(const u8* record, u32 stage, int) {
    constexpr u32 SEGMENT_BYTES = 2 * SEGMENT_DIM;
    const int lane = lane_index(), chunk = lane % 4;
    const auto lead_of = [](const u8* from) -> u32 { return reinterpret_cast<u64>(from) & SEGMENT_BYTES; };
    const auto copy_lines = [&](const u8* from, int first, int key, u32 byte, int lines) {
      const u32 to = stage + first * sizeof(Row) + place_in_rows(key, 0, chunk) + byte;
#pragma unroll
      for (int line = 0; line < lines; ++line)
        copy::async(to + line * 128, from + (byte + chunk * 16) + line * 128, from);
    };
#pragma unroll
    for (int first = 0; first < TILE; first += 8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = half * 4 + lane / 8;
        const u8* const from = record_of(record, first + key);
        copy_lines(from, first, key, lead_of(from) + lane / 4 % 2 * SEGMENT_BYTES, SEGMENTS / 2);
      }
      const u8* const from = record_of(record, first + lane / 4);
      copy_lines(from, first, lane / 4, lead_of(from) ? 0 : sizeof(Row) - SEGMENT_BYTES, 1);
    }
  }

  INLINE void score(Memory& memory, u32 keys, int, Scores& scores) const {
#pragma unroll
    for (int dim = 0; dim < KEY_DIM; dim += 16) {
      u32 query[HEAD_TILES][4];
#pragma unroll
      for (int heads = 0; heads < HEAD_TILES; ++heads)
        matrix::load(query[heads], square_at(shared_address(memory.queries), heads, dim));
#pragma unroll
      for (int step = 0; step < KEY_STEPS; ++step) {
        u32 words[4];
        matrix::load(words, key_square_at(keys, step, dim));
#pragma unroll
        for (int heads = 0; heads < HEAD_TILES; ++heads)
          multiply_squares(scores[heads] + step * 8, query[heads], words);
      }
    }
  }
};
