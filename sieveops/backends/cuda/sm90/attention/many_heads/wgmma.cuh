// The warpgroup matrix instructions of the many-heads kernel, on 16-bit operands with 128-byte swizzle.
#pragma once
#include "sm90/attention/many_heads/shared.cuh"
#include "sm90/hopper.cuh"

#define OPERANDS_0_TO_31 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, " \
  "%23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_32_TO_127 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, " \
  "%74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, " \
  "%95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define WGMMA_OF(TYPE, ADDS, SHAPE, ...)                             \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, " ADDS ", 0;\n" \
               "wgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE "." TYPE " " __VA_ARGS__)
#define WGMMA(...)                                                   \
  if constexpr (CACHE == Format::fp16) WGMMA_OF("f16", __VA_ARGS__); \
  else WGMMA_OF("bf16", __VA_ARGS__)

INLINE u64 panel_descriptor(u32 panel) { return matrix_descriptor(panel, 16, ATOM_BYTES, Swizzle::bytes128); }

// sums (+)= a b^T for 64 keys, with the queries in registers.
template <bool ADDS>
INLINE void score_keys(float (&sums)[32], const u32 (&a)[4], u64 b) {
  WGMMA("%37", "m64n64k16", "{" OPERANDS_0_TO_31 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, 0;\n}"
        : SUMS_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADDS ? 1 : 0));
}

// sums += a b^T, with the queries in shared memory.
INLINE void score_keys(float (&sums)[32], u64 a, u64 b) {
  WGMMA("1", "m64n64k16", "{" OPERANDS_0_TO_31 "}, %32, %33, adds, 1, 1, 0, 0;\n}" : SUMS_32(0) : "l"(a), "l"(b));
}

// sums (+)= a b for 16 keys and 256 dimensions.
INLINE void weigh_values(float (&sums)[128], u64 a, u64 b, bool adds) {
  WGMMA("%130", "m64n256k16", "{" OPERANDS_0_TO_31 ", " OPERANDS_32_TO_127 "}, %128, %129, adds, 1, 1, 0, 1;\n}"
        : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96) : "l"(a), "l"(b), "r"(static_cast<u32>(adds)));
}
