// Votes, reductions and scans over a warp. All its lanes call them.
#pragma once
#include "include/common.cuh"

namespace warp {

// True in one lane.
INLINE bool elect() {
  u32 chosen;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}" : "=r"(chosen));
  return chosen;
}

// A value that all lanes share, in a form that the compiler keeps in a uniform register and never works out anew.
INLINE int uniform(int value) { return __reduce_max_sync(FULL_WARP, value); }

INLINE u32 sum(u32 value) { return __reduce_add_sync(FULL_WARP, value); }

INLINE float max(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(FULL_WARP, value, distance));
  return value;
}

// The sum over this lane and the lower ones.
template <class T>
INLINE T inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = __shfl_up_sync(FULL_WARP, value, distance);
    if (lane_index() >= distance) value += lower;
  }
  return value;
}

// The same in two instructions a step, by the shuffle's own predicate, for code that latency bounds.
INLINE u32 inclusive_sum_predicated(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    asm volatile(
        "{\n.reg .pred inside;\n.reg .b32 lower;\n"
        "shfl.sync.up.b32 lower|inside, %0, %1, 0, -1;\n"
        "@inside add.u32 %0, %0, lower;\n}"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

// A quad is the four adjacent lanes that share a row of a matrix fragment.
INLINE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(FULL_WARP, value, 1));
  return fmaxf(value, __shfl_xor_sync(FULL_WARP, value, 2));
}

INLINE float quad_sum(float value) {
  value += __shfl_xor_sync(FULL_WARP, value, 1);
  return value + __shfl_xor_sync(FULL_WARP, value, 2);
}

}  // namespace warp
