// A row's scores in global memory, in SCORE_ELEMENT.
#pragma once
#include "topk/picks.cuh"

#if SCORE_BYTES == 4
using Score = float;
using FourScores = uint4;
#else
using Score = u16;
using FourScores = uint2;
#endif

// NaN as one float, and as two of either narrower type.
INLINE FourScores four_nans() {
  constexpr u32 WORD = 0x7fff7fff;
#if SCORE_BYTES == 4
  return {WORD, WORD, WORD, WORD};
#else
  return {WORD, WORD};
#endif
}

constexpr u32 PER_VECTOR = 16 / sizeof(Score);

INLINE float widen(float score) { return score; }
INLINE float widen(u16 bits) {
  return SCORE_ELEMENT == codec::FP16 ? codec::fp16_to_float(bits) : codec::bf16_to_float(bits);
}

// Score `index` of those packed in `words`.
INLINE float unpack(const u32* words, int index) {
  if (sizeof(Score) == 4) return __uint_as_float(words[index]);
  return widen(static_cast<u16>(words[index / 2] >> index % 2 * 16));
}

// The scores at indices [begin, end) of `base`, which is aligned for vector loads.
struct Window {
  const Score* base;
  u32 begin, end;
  u32 position_of_base;  // wraps around where it is negative
  bool is_ragged;        // whether a vector at either end reaches outside the tensor's row
};

// A window as an ordered source.
struct WindowScores {
  static constexpr int BATCH = 8;
  const Score* first;
  u32 size, first_position;

  INLINE explicit WindowScores(const Window& window)
      : first(window.base + window.begin),
        size(window.end - window.begin),
        first_position(window.position_of_base + window.begin) {}
  INLINE float score(u32 index) const { return widen(first[index]); }
  INLINE int position(u32 index) const { return first_position + index; }
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for_each_score(*this, visit);
  }
};
