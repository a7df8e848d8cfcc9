// Moves chunks of 8 adjacent elements of any stored type, at any alignment. Loading is apart from decoding so that a
// thread can have several loads in flight.
#pragma once
#include "include/codec.cuh"

using codec::CHUNK, codec::Floats, codec::Packed;

// Threads are numbered in 64 bits, since a call may have more than 2^32 chunks.
INLINE u64 thread_number() { return static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; }

// 8, 16 or 32 bytes at an address that is aligned to them, or to 16.
template <int BYTES>
INLINE Packed load_aligned(const void* address) {
  if constexpr (BYTES == 8) {
    const uint2 pair = *reinterpret_cast<const uint2*>(address);
    return {pair.x, pair.y};
  } else {
    const uint4* quads = reinterpret_cast<const uint4*>(address);
    const uint4 low = quads[0], high = BYTES == 32 ? quads[1] : uint4{};
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
}

template <int BYTES>
INLINE void store_aligned(void* address, const Packed& packed) {
  const u32* words = packed.words;
  uint4* quads = reinterpret_cast<uint4*>(address);
  if constexpr (BYTES == 8) *reinterpret_cast<uint2*>(address) = {words[0], words[1]};
  if constexpr (BYTES >= 16) quads[0] = {words[0], words[1], words[2], words[3]};
  if constexpr (BYTES == 32) quads[1] = {words[4], words[5], words[6], words[7]};
}

template <class Word>
INLINE bool is_whole_and_aligned(const Word* row, int first, int width) {
  constexpr int ALIGNMENT = sizeof(Word) == 1 ? 8 : 16;
  return first >= 0 && first <= width - CHUNK && reinterpret_cast<u64>(row + first) % ALIGNMENT == 0;
}

template <class Word>
INLINE Packed load_elements(const Word* row, int first, int width) {
  constexpr int SIZE = sizeof(Word);
  Packed packed = {};
  if (is_whole_and_aligned(row, first, width)) return load_aligned<CHUNK * SIZE>(row + first);
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    if (static_cast<u32>(first + i) < static_cast<u32>(width))
      packed.words[i * SIZE / 4] |= static_cast<u32>(row[first + i]) << (i * SIZE % 4 * 8);
  }
  return packed;
}

template <class Word>
INLINE void store_elements(Word* row, int first, int width, const Packed& packed) {
  constexpr int SIZE = sizeof(Word);
  const u32* words = packed.words;
  if (is_whole_and_aligned(row, first, width)) return store_aligned<CHUNK * SIZE>(row + first, packed);
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    if (first + i < width) row[first + i] = static_cast<Word>(words[i * SIZE / 4] >> (i * SIZE % 4 * 8));
  }
}

// The chunk from element `first` of a row. What lies outside [0, width) is not read, and comes back as zero bits.
// A chunk of e2m1 is one word, which must be whole and aligned.
INLINE Packed load_chunk(const u8* row, codec::Element type, int first, int width) {
  if (type == codec::E2M1) return {reinterpret_cast<const u32*>(row)[first / CHUNK]};
  if (codec::size_of(type) == 2) return load_elements(reinterpret_cast<const u16*>(row), first, width);
  if (codec::size_of(type) == 4) return load_elements(reinterpret_cast<const u32*>(row), first, width);
  return load_elements(row, first, width);
}

// The same for a row of `width` floats that is parted anywhere: `front_width` of them, and then `back`.
INLINE Packed load_joined(const u8* front, const u8* back, codec::Element type, int first, int front_width, int width) {
  const int past = first - front_width, back_width = width - front_width;
  const bool in_back = past >= 0;
  Packed packed = load_chunk(in_back ? back : front, type, in_back ? past : first, in_back ? back_width : front_width);
  if (!in_back && past > -CHUNK) {
    const Packed rest = load_chunk(back, type, past, back_width);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) packed.words[i] |= rest.words[i];
  }
  return packed;
}

INLINE void store_chunk(u8* row, codec::Element type, int first, int width, const Packed& packed) {
  if (type == codec::E2M1) reinterpret_cast<u32*>(row)[first / CHUNK] = packed.words[0];
  else if (codec::size_of(type) == 2) store_elements(reinterpret_cast<u16*>(row), first, width, packed);
  else if (codec::size_of(type) == 4) store_elements(reinterpret_cast<u32*>(row), first, width, packed);
  else store_elements(row, first, width, packed);
}

INLINE u32 load_element(const u8* row, codec::Element type, int index) {
  if (codec::size_of(type) == 4) return reinterpret_cast<const u32*>(row)[index];
  return codec::size_of(type) == 2 ? reinterpret_cast<const u16*>(row)[index] : row[index];
}

// As two words and with no branch, since one would make the thread's later loads wait for this one.
INLINE i64 load_index(const void* indices, int are_int64, i64 index) {
  const int* words = static_cast<const int*>(indices) + (index << are_int64);
  int low, last;
  asm volatile("ld.relaxed.cta.global.b32 %0, [%2];\nld.relaxed.cta.global.b32 %1, [%3];"
               : "=r"(low), "=r"(last)
               : "l"(words), "l"(words + are_int64)
               : "memory");
  return static_cast<i64>(static_cast<u64>(last >> (are_int64 ? 0 : 31)) << 32 | static_cast<u32>(low));
}

INLINE void store_element(u8* row, codec::Element type, int index, u32 bits) {
  if (codec::size_of(type) == 4) reinterpret_cast<u32*>(row)[index] = bits;
  else if (codec::size_of(type) == 2) reinterpret_cast<u16*>(row)[index] = bits;
  else row[index] = bits;
}
