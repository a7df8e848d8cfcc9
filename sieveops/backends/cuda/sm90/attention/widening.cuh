// Widens quantised values to bf16 in shared memory. Their bits only move, which leaves them a power of two too small,
// and one multiplication applies both that and their scale.
#pragma once
#include "sm90/attention/problem.cuh"

INLINE uint4 scaled(uint4 pairs, float factor) {
  const auto times = [factors = codec::pack_bf16(factor, factor)](u32 pair) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
  };
  return {times(pairs.x), times(pairs.y), times(pairs.z), times(pairs.w)};
}

// Eight e4m3 bytes, the first pair of words or else the second, as bf16 that are 2^120 times too small.
INLINE uint4 moved_bits(uint2 first, uint2 second, bool takes_second) {
  const auto pair = [takes_second](u32 low, u32 high, u32 selector) {
    return codec::e4m3_bits_as_bf16(low, high, selector + takes_second * codec::SECOND_WORD);
  };
  constexpr u32 EARLY = codec::select_bytes(0, 1), LATE = codec::select_bytes(2, 3);
  return {pair(first.x, second.x, EARLY), pair(first.x, second.x, LATE), pair(first.y, second.y, EARLY),
          pair(first.y, second.y, LATE)};
}

// Multiplies by `lacking` the 16-byte chunks whose scales were too large to take it in. A bit stands for each.
template <class AddressOf>
INLINE void make_up_for(float lacking, u32 chunks, AddressOf address_of) {
  for (; chunks; chunks &= chunks - 1) {
    const u32 at = address_of(__ffs(chunks) - 1);
    memory::store_shared(at, scaled(memory::load_shared(at), lacking));
  }
}

// 16 adjacent dimensions of a microscaled record, which share a scale. Both codecs are exact in bf16.
template <bool FP4>
struct Run {
  uint4 codes;  // FP4's take two words
  u32 scale;

  // Where the codes and the scale of a record's run lie.
  INLINE static u32 codes_byte(u32 run) { return run * (FP4 ? 8 : 16); }
  INLINE static u32 scale_byte(u32 run) { return codes_byte(VALUE_DIM / 16) + (FP4 ? run : run / 2); }
  INLINE static float lacking() { return FP4 ? 0x1p126f : 0x1p120f; }

  INLINE void read(const u8* codes_at, const u8* scale_at) {
    if constexpr (FP4) *reinterpret_cast<uint2*>(&codes) = *reinterpret_cast<const uint2*>(codes_at);
    else codes = *reinterpret_cast<const uint4*>(codes_at);
    scale = *scale_at;
  }

  INLINE uint4 moved_half(bool second) const {
    if constexpr (FP4) return codec::e2m1_bits_as_bf16(second ? codes.y : codes.x);
    else return moved_bits({codes.x, codes.y}, {codes.z, codes.w}, second);
  }

  // Writes two chunks, at `to` and then at `to ^ 16`. Half of the lanes begin with their second, which avoids bank
  // conflicts. A run that is not `seen` may hold anything, and becomes zeros. Returns whether they still lack a factor.
  INLINE bool write(u32 to, bool second_first, bool seen = true) const {
    const float factor = seen ? codec::decode_element(scale, FP4 ? codec::E4M3 : codec::UE8M0) : 0.0f;
    const bool lacks = fabsf(factor) >= (FP4 ? 4.0f : 256.0f);
    const float lifted = lacks ? factor : factor * lacking();
    memory::store_shared(to, scaled(moved_half(second_first), lifted));
    memory::store_shared(to ^ 16, scaled(moved_half(!second_first), lifted));
    return lacks;
  }
};
