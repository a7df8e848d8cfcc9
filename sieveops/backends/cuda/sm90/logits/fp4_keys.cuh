// Widens MXFP4 keys in registers, to e4m3 under one fp32 scale. From there on they are scored like any other key.
//
// A group's eight magnitudes, at its distance under the key's largest scale, make a table that `prmt` looks four codes
// up in. Lane c of a quad takes the whole of group c, so it needs only one table for each key. That permutes the
// dimensions, and `copy_queries` permutes the queries' alike.
#pragma once
#include "include/registers.cuh"
#include "sm90/logits/group_scales.cuh"

// Under the largest scale a 6 becomes 384, so a 0.5 is still an e4m3 under a scale 2^14 smaller. Past that it rounds.
enum : int { FP4_LIFT = 6 };

// The table for groups whose scale is 2^lane times smaller than their key's largest.
INLINE uint2 magnitudes_of_lane() {
  const float scale = __int_as_float(127 + FP4_LIFT - registers::fresh_lane_index() << 23);
  const codec::Floats magnitudes = {0, 0.5f * scale, scale, 1.5f * scale, 2 * scale, 3 * scale, 4 * scale, 6 * scale};
  const codec::Packed table = codec::encode(magnitudes, codec::E4M3);
  return {table.words[0], table.words[1]};
}

// Fills wgmma's A operands for a warp's 32 keys. Returns the scale of key `lane / 4 + lane % 4 * 8`.
INLINE float widen_fp4_keys(u32 (&halves)[2][16], const u8* keys, const float* scale_words) {
  const int lane = registers::fresh_lane_index();
  const int largest = largest_exponent(__float_as_uint(scale_words[lane / 4 + lane % 4 * 8]));
  const uint2 tables = magnitudes_of_lane();
#pragma unroll
  for (int i = 0; i < 4; ++i) {  // key lane / 4 + 8 i
    const uint4 group = memory::load_shared(shared_address(keys) + (32 * i + lane) * 16);
    const int exponent = reinterpret_cast<const u8*>(scale_words)[32 * i + lane];
    const int distance = min(__shfl_sync(FULL_WARP, largest, i, 4) - exponent, 31);
    const uint2 table = {__shfl_sync(FULL_WARP, tables.x, distance), __shfl_sync(FULL_WARP, tables.y, distance)};
    const u32 words[STEPS] = {group.x, group.y, group.z, group.w};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const uint2 bytes = codec::e2m1_word_to_e4m3(words[step], table);
      halves[i / 2][4 * step + i % 2] = bytes.x, halves[i / 2][4 * step + 2 + i % 2] = bytes.y;
    }
  }
  const float scale = codec::ue8m0_to_float(largest);
  return fmaf(scale, 1.0f / (1 << FP4_LIFT), scale * 0.0f);  // the byte 0xff reads as infinity, and means NaN
}
