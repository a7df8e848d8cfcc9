// One rank's share of a request: of every `round` positions, the `interleave` that begin at `first`.
#pragma once
#include "include/common.cuh"

// Positions lie under 2^31, so the host caps `round` and `first` there.
struct ShardView {
  u32 round, first, interleave;

  INLINE int local_length(u32 length) const {
    const u32 rounds = length / round, rest = length - rounds * round;
    return rounds * interleave + (rest > first ? min(rest - first, interleave) : 0);
  }

  // -1 if the position is negative or another rank's.
  INLINE int to_local(int position) const {
    const u32 rounds = static_cast<u32>(position) / round, offset = position - rounds * round - first;
    return position >= 0 && offset < interleave ? static_cast<int>(rounds * interleave + offset) : -1;
  }

  // -1 if the position is negative, or its result does not fit.
  INLINE int to_global(int local) const {
    const u32 rounds = static_cast<u32>(local) / interleave;
    const u64 position = static_cast<u64>(rounds) * round + first + (local - rounds * interleave);
    return local >= 0 && position < 0x7fffffff ? static_cast<int>(position) : -1;
  }
};
