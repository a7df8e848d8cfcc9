// A warp's matrix fragments: 8 x 8 matrices of 16 bits, for which lane i names the shared address of row i.
#pragma once
#include "include/codec.cuh"

namespace matrix {

INLINE void load(u32* words, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

INLINE void load_transposed(u32* words, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

INLINE void store(u32 row, u32 first, u32 second, u32 third, u32 fourth) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(first), "r"(second),
               "r"(third), "r"(fourth)
               : "memory");
}

INLINE void store_transposed(u32 row, u32 first, u32 second, u32 third, u32 fourth) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(first),
               "r"(second), "r"(third), "r"(fourth)
               : "memory");
}

// sums[0:4] += a b, as m16n8k16 on bf16 or fp16.
template <codec::Element ELEMENT>
INLINE void mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "                  \
      "{%8, %9}, {%0, %1, %2, %3};"                                \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (ELEMENT == codec::FP16) MMA("f16");
  else MMA("bf16");
#undef MMA
}

}  // namespace matrix
