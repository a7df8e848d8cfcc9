// Brings a row's queries into each score warp's registers. What meets fp8 keys becomes fp16, which they widen to in one
// instruction a pair, scaled by a power of two to fit it.
#pragma once
#include "sm90/attention/few_heads/shared.cuh"

// Beside fp8 dimensions the registers have no room for the others, which stay in shared memory.
constexpr int HELD_DIM = QUANTIZED ? FP8_DIM : KEY_DIM;
using Query = u32[HELD_DIM / 16][4];

// The score warps' threads, 8 to a head. What a row's start and end derive from these is not held between them.
INLINE int head_of_octet() { return registers::fresh_thread_index() / 8; }
INLINE int place_in_octet() { return registers::fresh_thread_index() % 8; }

// A thread's 8 dimensions out of every 64.
struct QueryChunks {
  static constexpr int CHUNKS = KEY_DIM / 64;
  const u16 *front, *tail;
  uint4 chunks[CHUNKS];

  INLINE QueryChunks(const Params& params, const Task& task)
      : front(query_at(params, task.row, task.first_head + head_of_octet(), 0)),
        tail(query_at(params, task.row, task.first_head + head_of_octet(), KEY_DIM - TAIL_DIM)) {}

  INLINE void prefetch() const {
    memory::prefetch(front + min(place_in_octet(), CHUNKS - 2) * 64);
    memory::prefetch(tail);
  }

  INLINE void fetch() {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i)
      chunks[i] = reinterpret_cast<const uint4*>(i < CHUNKS - 1 ? front + i * 64 : tail)[place_in_octet()];
  }

  // The largest biased exponent among the head's dimensions that meet fp8 keys.
  INLINE int exponent() const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * FP8_DIM / 64; ++i) {
      const uint4 chunk = chunks[i / 2];
      largest =
          __vimax3_u16x2(largest, (i % 2 ? chunk.x : chunk.y) & 0x7f807f80u, (i % 2 ? chunk.z : chunk.w) & 0x7f807f80u);
    }
    int exponent = max(largest >> 23, largest >> 7 & 0xff);
#pragma unroll
    for (int step = 1; step < 8; step *= 2) exponent = max(exponent, __shfl_xor_sync(FULL_WARP, exponent, step));
    return exponent;
  }

  INLINE void store(Shared& shared) const {
    const int shift = QUANTIZED ? max(exponent(), 15) - 14 : EXPONENT_BIAS, part = place_in_octet();
    if (QUANTIZED && part == 0) shared.query_unscales[head_of_octet()] = power_of_two(shift);
    const float scale = power_of_two(2 * EXPONENT_BIAS - shift);
    const auto narrow = [scale](u32 pair) {
      return codec::pack_fp16(codec::bf16_to_float(pair) * scale, __uint_as_float(pair & 0xffff0000u) * scale);
    };
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      u8* line = shared.query[head_of_octet()] + i * 128;
      if (i < FP8_DIM / 64) {
        // ldmatrix gives a lane four adjacent bytes of a key, so it must give it four adjacent elements of the query.
        uint2* pairs = reinterpret_cast<uint2*>(line) + part / 2 * 4 + part % 2;
        pairs[0] = {narrow(chunks[i].x), narrow(chunks[i].z)};
        pairs[2] = {narrow(chunks[i].y), narrow(chunks[i].w)};
      } else {
        reinterpret_cast<uint4*>(line)[part] = chunks[i];
      }
    }
  }
};

INLINE void load_query_step(const Shared& shared, int dim, u32 (&words)[4]) {
  matrix::load(words, shared_address(shared.query[lane_index() % 16]) + lane_index() / 16 * 16 + 2 * dim);
}

INLINE void load_query(const Shared& shared, Query& query) {
#pragma unroll
  for (int dim = 0; dim < HELD_DIM; dim += 16) load_query_step(shared, dim, query[dim / 16]);
}
