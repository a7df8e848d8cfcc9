// Steers the compiler's use of registers.
#pragma once
#include "include/common.cuh"

namespace registers {

// A warpgroup's budget for each thread. The kernel needs `__launch_bounds__(threads, 1)` and one branch for each role.
template <int COUNT>
INLINE void grow() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void shrink() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Keeps uses of these registers from moving across this point, as when a running wgmma owns them.
template <int N>
INLINE void fence(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Has a value worked out by this point and held from here on, by hiding where it came from.
template <class T>
INLINE void pin(T& value) {
  asm volatile("" : "+r"(value));
}

template <class T>
INLINE void pin_global(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// The opposite: these are read anew at each use, so that nothing derived from them is held across a loop.
INLINE u32 fresh_thread_index() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

INLINE u32 fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

}  // namespace registers
