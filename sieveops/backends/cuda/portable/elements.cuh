// Moves and converts chunks of 8 adjacent elements of any stored type, at any alignment.
//
// Loading is apart from decoding so that a thread can have several loads in flight. A type may be a run-time value:
// whole warps nearly always agree on it, and one compiled kernel then serves every format.
#pragma once
#include "include/common.cuh"

enum Type : int { BF16, FP16, FP32, E4M3, INT8, UE8M0 };  // as TYPES in _kernel.py

constexpr int CHUNK = 8;

// Elements as they lie in memory, in the leading words.
struct Packed {
  u32 words[CHUNK];
};

struct Floats {
  float at[CHUNK];
};

INLINE constexpr int size_of(int type) { return type == FP32 ? 4 : type <= FP16 ? 2 : 1; }

// Threads are numbered in 64 bits, since a call may have more than 2^32 chunks.
INLINE u64 thread_number() { return static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class Element>
INLINE bool is_whole_and_aligned(const Element* row, int first, int width) {
  constexpr int ALIGNMENT = sizeof(Element) == 1 ? 8 : 16;
  return first >= 0 && first <= width - CHUNK && reinterpret_cast<u64>(row + first) % ALIGNMENT == 0;
}

template <class Element>
INLINE Packed load_elements(const Element* row, int first, int width) {
  constexpr int SIZE = sizeof(Element);
  Packed packed = {};
  if (is_whole_and_aligned(row, first, width)) {
    if constexpr (SIZE == 1) {
      const uint2 pair = *reinterpret_cast<const uint2*>(row + first);
      return {pair.x, pair.y};
    }
    const uint4* quads = reinterpret_cast<const uint4*>(row + first);
    const uint4 low = quads[0], high = SIZE == 4 ? quads[1] : uint4{};
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    if (static_cast<u32>(first + i) < static_cast<u32>(width))
      packed.words[i * SIZE / 4] |= static_cast<u32>(row[first + i]) << (i * SIZE % 4 * 8);
  }
  return packed;
}

template <class Element>
INLINE void store_elements(Element* row, int first, int width, const Packed& packed) {
  constexpr int SIZE = sizeof(Element);
  const u32* words = packed.words;
  if (is_whole_and_aligned(row, first, width)) {
    uint4* quads = reinterpret_cast<uint4*>(row + first);
    if constexpr (SIZE == 1) *reinterpret_cast<uint2*>(row + first) = {words[0], words[1]};
    if constexpr (SIZE >= 2) quads[0] = {words[0], words[1], words[2], words[3]};
    if constexpr (SIZE == 4) quads[1] = {words[4], words[5], words[6], words[7]};
    return;
  }
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    if (first + i < width) row[first + i] = static_cast<Element>(words[i * SIZE / 4] >> (i * SIZE % 4 * 8));
  }
}

// The chunk from element `first` of a row. What lies outside [0, width) is not read, and comes back as zero bits.
INLINE Packed load_chunk(const u8* row, int type, int first, int width) {
  if (size_of(type) == 2) return load_elements(reinterpret_cast<const u16*>(row), first, width);
  if (size_of(type) == 4) return load_elements(reinterpret_cast<const u32*>(row), first, width);
  return load_elements(row, first, width);
}

INLINE void store_chunk(u8* row, int type, int first, int width, const Packed& packed) {
  if (size_of(type) == 2) store_elements(reinterpret_cast<u16*>(row), first, width, packed);
  else if (size_of(type) == 4) store_elements(reinterpret_cast<u32*>(row), first, width, packed);
  else store_elements(row, first, width, packed);
}

INLINE u32 load_element(const u8* row, int type, int index) {
  if (size_of(type) == 4) return reinterpret_cast<const u32*>(row)[index];
  return size_of(type) == 2 ? reinterpret_cast<const u16*>(row)[index] : row[index];
}

INLINE void store_element(u8* row, int type, int index, u32 bits) {
  if (size_of(type) == 4) reinterpret_cast<u32*>(row)[index] = bits;
  else if (size_of(type) == 2) reinterpret_cast<u16*>(row)[index] = bits;
  else row[index] = bits;
}

INLINE u16 half_word(const Packed& packed, int index) { return packed.words[index / 2] >> (index % 2 * 16); }

INLINE Floats decode(const Packed& packed, int type) {
  Floats floats;
  if (type == BF16) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = bf16_to_float(half_word(packed, i));
  } else if (type == FP16) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = fp16_to_float(half_word(packed, i));
  } else if (type == FP32) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = __uint_as_float(packed.words[i]);
  } else if (type == E4M3) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) {
      u32 halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(half_word(packed, i / 2)));
      floats.at[i] = fp16_to_float(halves);
      floats.at[i + 1] = fp16_to_float(halves >> 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = static_cast<i8>(packed.words[i / 4] >> (i % 4 * 8));
  }
  return floats;
}

// Rounds to nearest even. The 8-bit types saturate.
INLINE Packed encode(const Floats& floats, int type) {
  const float* at = floats.at;
  Packed packed = {};
  if (type == BF16) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) packed.words[i / 2] = pack_bf16(at[i], at[i + 1]);
  } else if (type == FP16) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) packed.words[i / 2] = pack_fp16(at[i], at[i + 1]);
  } else if (type == FP32) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) packed.words[i] = __float_as_uint(at[i]);
  } else if (type == E4M3) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) {
      u16 pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(at[i + 1]), "f"(at[i]));
      packed.words[i / 4] |= static_cast<u32>(pair) << (i % 4 * 8);
    }
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i)
      packed.words[i / 4] |= (max(min(__float2int_rn(at[i]), 127), -127) & 0xffu) << (i % 4 * 8);
  }
  return packed;
}

INLINE float decode_element(u32 bits, int type) {
  // The ue8m0 byte 0 means 2^-127, which is a subnormal.
  return type == UE8M0 ? __uint_as_float(max(bits << 23, 1u << 22)) : decode({bits}, type).at[0];
}

INLINE u32 encode_element(float value, int type) {
  return type == UE8M0 ? __float_as_uint(value) >> 23 : encode({value}, type).words[0];
}
