// Moves matrix fragments between shared memory and registers, and small asynchronous copies into shared memory.
#pragma once
#include "include/common.cuh"

INLINE void load_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

INLINE void load_matrices(u32 (&words)[2], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1]) : "r"(row) : "memory");
}

INLINE void load_matrices_transposed(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

INLINE void store_matrices(u32 row, u32 first, u32 second, u32 third, u32 fourth) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(row), "r"(first), "r"(second), "r"(third), "r"(fourth) : "memory");
}

INLINE uint4 load_shared_chunk(u32 address) {
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w) : "r"(address) : "memory");
  return chunk;
}

INLINE void store_shared_chunk(u32 address, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w) : "memory");
}

// Copies 4, 8 or 16 bytes. Unless `present`, it reads nothing and writes zeros.
template <int BYTES>
INLINE void copy_async(u32 destination, const void* source, bool present = true) {
  if constexpr (BYTES == 16)
    asm volatile("{\n.reg .pred absent;\nsetp.eq.u32 absent, %2, 0;\n"
                 "cp.async.cg.shared.global [%0], [%1], 16, absent;\n}"
                 :: "r"(destination), "l"(source), "r"(static_cast<u32>(present)) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(destination), "l"(source), "n"(BYTES), "r"(present ? BYTES : 0) : "memory");
}

INLINE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void copies_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Keeps the barrier's phase open until this thread's copies have landed. It does not count as an arrival.
INLINE void hold_barrier_for_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's copies have landed.
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
