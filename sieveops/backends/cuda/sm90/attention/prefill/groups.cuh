// Neighbouring rows that share one gather: their heads, padded to 8 or 16, make up the many-heads kernel's 64.
//
// That kernel reads the union of the rows' keys. A tile of 64 has a mask word for each quad position of each score
// warp, whose bit i says whether that thread's score i belongs to a key which its row picked.
#pragma once
#include "include/common.cuh"

constexpr int GROUP_HEADS = 64;
constexpr int MASKED_KEYS = 64;
constexpr int MASK_WORDS = 16;
constexpr int FEWEST_MASKED_TILES = 2;  // the kernel pads a task with empty tiles

INLINE int mask_word(int score_warp, int quad_position) { return score_warp * 4 + quad_position; }

// A word of the masks, from a byte for each key of the union with a bit for each row that picked it.
INLINE u32 mask_of(const u8* pickers, int word, int head_shift) {
  const int first_head = word % MASK_WORDS / 4 * 16,
            rows[2] = {first_head >> head_shift, (first_head + 8) >> head_shift};
  const u16* pairs = reinterpret_cast<const u16*>(pickers + word / MASK_WORDS * MASKED_KEYS) + word % 4;
  u32 mask = 0;
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const u32 pair = pairs[i / 4 * 4] >> rows[i / 2 % 2];
    mask |= ((pair & 1) | (pair >> 7 & 2)) << i;
  }
  return mask;
}
