// Loads, stores and prefetches that the compiler must issue as they are written.
#pragma once
#include "include/common.cuh"

namespace memory {

INLINE uint4 load_shared(u32 address) {
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(address)
               : "memory");
  return chunk;
}

INLINE void store_shared(u32 address, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z),
               "r"(chunk.w)
               : "memory");
}

// Zeros unless `wanted`, with no branch.
INLINE uint4 load_if(const void* address, bool wanted) {
  uint4 chunk = {};
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n@p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
               : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
               : "l"(address), "r"(+wanted)
               : "memory");
  return chunk;
}

// For bytes that this kernel will not read, so L2 drops them first.
INLINE void store_streaming(void* address, uint4 chunk) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z),
               "r"(chunk.w)
               : "memory");
}

// Four atomic additions in one instruction, from Hopper on, or nothing.
INLINE void add_if(float* address, float4 terms, bool wanted) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n@p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};\n}" ::"l"(address),
      "f"(terms.x), "f"(terms.y), "f"(terms.z), "f"(terms.w), "r"(+wanted)
      : "memory");
}

// May come before `wait_for_inputs()`: it bypasses L1, where a value that the previous kernel has yet to write would
// linger.
INLINE int load_relaxed(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// The same with no branch; -1 unless `wanted`.
INLINE int load_relaxed_if(const int* address, bool wanted) {
  int value = -1;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p ld.relaxed.gpu.global.s32 %0, [%1];\n}"
               : "+r"(value)
               : "l"(address), "r"(+wanted)
               : "memory");
  return value;
}

// L2 is coherent, so these too may come before `wait_for_inputs()`.
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE void prefetch_if(const void* address, bool wanted) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p prefetch.global.L2 [%0];\n}" ::"l"(address), "r"(+wanted));
}

// The address and the size are multiples of 16.
INLINE void prefetch_bulk(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

}  // namespace memory
