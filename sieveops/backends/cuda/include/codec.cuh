// Every conversion to and from a stored element. In a pair, the low half lies at the lower address.
//
// `decode` and `encode` take the element as a value, which may be known only at run time: whole warps nearly always
// agree on it, and one compiled kernel then serves every format.
#pragma once
#include "include/common.cuh"

namespace codec {

enum Element : int { BF16, FP16, FP32, E4M3, INT8, UE8M0, E2M1 };  // codec.py lists them for the host

// In bytes, of an element that has at least one.
INLINE constexpr int size_of(Element element) { return element == FP32 ? 4 : element <= FP16 ? 2 : 1; }

// For an element that is known to be one of the wide floats, which spares a kernel the code for the others.
INLINE Element as_float(Element element) { return element == BF16 ? BF16 : element == FP16 ? FP16 : FP32; }

INLINE float bf16_to_float(u16 bits) { return __uint_as_float(static_cast<u32>(bits) << 16); }

INLINE float fp16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The byte 0 means 2^-127, which is a subnormal.
INLINE float ue8m0_to_float(u32 byte) { return __uint_as_float(max(byte << 23, 1u << 22)); }

// In fp32's fields the low four bits read 2^-126 times their value, the subnormal too.
INLINE float e2m1_to_float(u32 code) { return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f; }

INLINE u32 e4m3_pair_to_fp16(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

INLINE uint2 e4m3_word_to_fp16(u32 word) {
  uint2 halves;
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(word));
  return halves;
}

// Unlike `__byte_perm`, a selector's nibble with bit 3 set fills its byte with the chosen byte's sign.
INLINE u32 permute_bytes(u32 first, u32 second, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
  return first;
}

// Two of the eight e4m3 bytes of `first` and `second` as a bf16 pair, 2^120 times too small: the sign and the other
// 7 bits just move. `selector` is `select_bytes(...)`; adding SECOND_WORD to it moves on by four bytes.
INLINE u32 e4m3_bits_as_bf16(u32 first, u32 second, u32 selector) {
  return permute_bytes(first, second, selector) * 16 & 0x87f087f0u;
}

INLINE constexpr u32 select_bytes(int low, int high) { return low * 0x11 + high * 0x1100 + 0x8080; }
constexpr u32 SECOND_WORD = 0x4444;

// Eight e2m1 codes as bf16 that are 2^126 times too small, in the same way.
INLINE uint4 e2m1_bits_as_bf16(u32 word) {
  const auto pair = [word](int byte) {
    return permute_bytes(word * 16, word, select_bytes(byte, 4 + byte)) * 4 & 0x81c081c0u;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Eight e2m1 codes as e4m3 bytes, given the bytes that their eight magnitudes become.
INLINE uint2 e2m1_word_to_e4m3(u32 word, uint2 magnitudes) {
  const auto four = [&](u32 codes, u32 sign_selector) {
    // The product turns each byte of 0xff into 0x80. It spares the integer pipe, which the lookups keep busy.
    const u32 signs = permute_bytes(word * 16, word, sign_selector) * 0x7f7f7f80u;
    return signs + permute_bytes(magnitudes.x, magnitudes.y, codes);
  };
  const u32 codes = word & 0x77777777u;
  return {four(codes, 0xd9c8), four(codes >> 16, 0xfbea)};
}

// All of these round to nearest even.
INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 pack_fp16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <Element TO>
INLINE u32 pack(float low, float high) {
  return TO == FP16 ? pack_fp16(low, high) : pack_bf16(low, high);
}

INLINE u32 pack_fp16_saturating(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u16 pack_e4m3_saturating(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// It saturates. The addend's last place is e2m1's at this magnitude, so the sum rounds.
INLINE float round_to_e2m1(float value) {
  const float magnitude = fminf(fabsf(value), 6.0f);
  const float addend = __uint_as_float((__float_as_uint(fmaxf(magnitude, 1.0f)) & 0x7f800000) + (22 << 23));
  return copysignf(__fadd_rn(magnitude, addend) - addend, value);
}

INLINE u32 float_to_e2m1(float value) {
  const u32 bits = __float_as_uint(round_to_e2m1(value) * 0x1p-126f);
  return (bits >> 28 & 8) | (bits >> 22 & 7);
}

constexpr int CHUNK = 8;  // adjacent elements that are converted together

// A chunk as it lies in memory, in the leading words.
struct Packed {
  u32 words[CHUNK];

  INLINE u16 half_word(int index) const { return words[index / 2] >> (index % 2 * 16); }
};

struct Floats {
  float at[CHUNK];
};

// For values; a ue8m0 scale goes through `decode_element`.
INLINE Floats decode(const Packed& packed, Element element) {
  Floats floats;
  if (element == BF16) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = bf16_to_float(packed.half_word(i));
  } else if (element == FP16) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = fp16_to_float(packed.half_word(i));
  } else if (element == FP32) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = __uint_as_float(packed.words[i]);
  } else if (element == E4M3) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) {
      const u32 halves = e4m3_pair_to_fp16(packed.half_word(i / 2));
      floats.at[i] = fp16_to_float(halves);
      floats.at[i + 1] = fp16_to_float(halves >> 16);
    }
  } else if (element == E2M1) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = e2m1_to_float(packed.words[0] >> 4 * i);
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = static_cast<i8>(packed.words[i / 4] >> (i % 4 * 8));
  }
  return floats;
}

// Rounds to nearest even. Elements under 16 bits saturate.
INLINE Packed encode(const Floats& floats, Element element) {
  const float* at = floats.at;
  Packed packed = {};
  if (element == BF16) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) packed.words[i / 2] = pack_bf16(at[i], at[i + 1]);
  } else if (element == FP16) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) packed.words[i / 2] = pack_fp16(at[i], at[i + 1]);
  } else if (element == FP32) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) packed.words[i] = __float_as_uint(at[i]);
  } else if (element == E4M3) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2)
      packed.words[i / 4] |= static_cast<u32>(pack_e4m3_saturating(at[i], at[i + 1])) << (i % 4 * 8);
  } else if (element == E2M1) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) packed.words[0] |= float_to_e2m1(at[i]) << 4 * i;
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i)
      packed.words[i / 4] |= (max(min(__float2int_rn(at[i]), 127), -127) & 0xffu) << (i % 4 * 8);
  }
  return packed;
}

INLINE float decode_element(u32 bits, Element element) {
  return element == UE8M0 ? ue8m0_to_float(bits) : decode({bits}, element).at[0];
}

INLINE u32 encode_element(float value, Element element) {
  return element == UE8M0 ? __float_as_uint(value) >> 23 : encode({value}, element).words[0];
}

}  // namespace codec
