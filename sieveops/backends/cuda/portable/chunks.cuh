// Moves chunks of 8 adjacent elements of any stored type, at any alignment. Loading is apart from decoding so that a
// thread can have several loads in flight.
#pragma once
#include "include/codec.cuh"

using codec::CHUNK, codec::Floats, codec::Packed;

// Threads are numbered in 64 bits, since a call may have more than 2^32 chunks.
INLINE u64 thread_number() { return static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class Word>
INLINE bool is_whole_and_aligned(const Word* row, int first, int width) {
  constexpr int ALIGNMENT = sizeof(Word) == 1 ? 8 : 16;
  return first >= 0 && first <= width - CHUNK && reinterpret_cast<u64>(row + first) % ALIGNMENT == 0;
}

template <class Word>
INLINE Packed load_elements(const Word* row, int first, int width) {
  constexpr int SIZE = sizeof(Word);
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

template <class Word>
INLINE void store_elements(Word* row, int first, int width, const Packed& packed) {
  constexpr int SIZE = sizeof(Word);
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

INLINE i64 load_index(const void* indices, bool are_int64, i64 index) {
  return are_int64 ? static_cast<const i64*>(indices)[index] : static_cast<const int*>(indices)[index];
}

INLINE void store_element(u8* row, codec::Element type, int index, u32 bits) {
  if (codec::size_of(type) == 4) reinterpret_cast<u32*>(row)[index] = bits;
  else if (codec::size_of(type) == 2) reinterpret_cast<u16*>(row)[index] = bits;
  else row[index] = bits;
}
