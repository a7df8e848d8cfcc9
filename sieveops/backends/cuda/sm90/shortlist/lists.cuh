// What the kernels that select while scoring share: each row's scratch, and the positions that a row must keep.
//
// A row has a slot of `width` words. A short row's logits fill it. A long row's slot holds first a sample of its
// logits, and then its shortlist: the candidates that pass its gate, in no order.
#pragma once
#include "include/memory.cuh"

// It passes a row's best positions, down to some place in the order of picks: by score, and among ties by position.
struct alignas(16) Gate {
  float bound;        // what a score must exceed
  float early_bound;  // the same in warps' tiles that begin before `early_end`, where ties pass too
  int early_end;
  float high;  // a guess at a score above the k-th best
};

// Its arrays begin at the run's first row, except for `keep_from`. They may share a cache line that an earlier
// kernel, still running, has brought into L1, so they are read past it.
struct Shortlists {
  Gate* gates;
  int* counts;           // of candidates, which may be more than the slot holds
  int* strides;          // of the samples
  int* failed;           // how many rows must be scored again, and then those rows
  const int* keep_from;  // null if `keep_last` holds
  int width;
  int k;
  int keep_first, keep_last;

  INLINE bool is_long(int length) const { return length > width; }
  INLINE u32 capacity() const { return width / 2; }

  INLINE u32 count_of(int row) const { return memory::load_relaxed(counts + row); }

  INLINE Gate gate_of(int row) const {
    const auto word = [&](int i) { return memory::load_relaxed(reinterpret_cast<const int*>(gates + row) + i); };
    return {__int_as_float(word(0)), __int_as_float(word(1)), word(2), __int_as_float(word(3))};
  }

  // The first of the last positions that a row keeps, or its length.
  INLINE int kept_from(int row, int length) const {
    return max(keep_from ? min(keep_from[row], length) : length - keep_last, 0);
  }
};
