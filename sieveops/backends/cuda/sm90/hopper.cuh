// What surrounds Hopper's warpgroup matrix instruction: operand descriptors, ordering and register budgets.
#pragma once
#include "include/async.cuh"

enum class Swizzle : u64 { none = 0, bytes128 = 1, bytes64 = 2, bytes32 = 3 };

// Describes an operand in shared memory. Adding n moves it on by 16 n bytes.
// K-major and swizzled: `stride_bytes` lies between groups of 8 rows, and `leading_bytes` is unused.
// MN-major and swizzled: `stride_bytes` lies between groups of 8 along K, `leading_bytes` between swizzle widths.
INLINE u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, Swizzle swizzle) {
  const u32 low = ((address & 0x3ffff) >> 4) | (leading_bytes >> 4 << 16);
  return low | static_cast<u64>(stride_bytes >> 4) << 32 | static_cast<u64>(swizzle) << 62;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of registers that a running wgmma owns across this point.
template <int N>
INLINE void pin_registers(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
INLINE void pin_registers(u32 (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

template <int REGISTERS>
INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

template <int REGISTERS>
INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
