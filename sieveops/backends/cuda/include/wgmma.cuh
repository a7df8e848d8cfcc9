// Hopper's warpgroup matrix instructions, with fp32 sums. An `a` of four words lies in registers; every other operand
// lies in shared memory, K-major unless said otherwise.
#pragma once
#include "include/codec.cuh"

namespace wgmma {

enum class Swizzle : u64 { none = 0, bytes128 = 1, bytes64 = 2, bytes32 = 3 };

// Describes an operand in shared memory. Adding n moves it on by 16 n bytes.
// K-major and swizzled: `stride_bytes` lies between groups of 8 rows, and `leading_bytes` is unused.
// MN-major and swizzled: `stride_bytes` lies between groups of 8 along K, `leading_bytes` between swizzle widths.
INLINE u64 descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, Swizzle swizzle) {
  const u32 low = ((address & 0x3ffff) >> 4) | (leading_bytes >> 4 << 16);
  return low | static_cast<u64>(stride_bytes >> 4) << 32 | static_cast<u64>(swizzle) << 62;
}

// The place of a 16-byte chunk among adjacent lines of 128 bytes, in that swizzle.
INLINE u32 swizzled(int line, int chunk) { return line * 128 + (chunk ^ line % 8) * 16; }

INLINE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// clang-format off
#define OPERANDS_0_TO_15 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OPERANDS_0_TO_31 \
  OPERANDS_0_TO_15 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_0_TO_63 \
  OPERANDS_0_TO_31 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS_0_TO_95 \
  OPERANDS_0_TO_63 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define OPERANDS_0_TO_127 \
  OPERANDS_0_TO_95 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(MODE, i) MODE(sums[i]), MODE(sums[i + 1]), MODE(sums[i + 2]), MODE(sums[i + 3])
#define SUMS_16(MODE, i) SUMS_4(MODE, i), SUMS_4(MODE, i + 4), SUMS_4(MODE, i + 8), SUMS_4(MODE, i + 12)
#define SUMS_32(MODE, i) SUMS_16(MODE, i), SUMS_16(MODE, i + 16)
#define WGMMA_OF(TYPE, ADDS, SHAPE, ...) \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, " ADDS ", 0;\n" \
               "wgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE "." TYPE " " __VA_ARGS__)
#define WGMMA_16_BITS(...) \
  if constexpr (ELEMENT == codec::FP16) WGMMA_OF("f16", __VA_ARGS__); \
  else WGMMA_OF("bf16", __VA_ARGS__)

// sums = a b^T, or += with ADDS.
template <codec::Element ELEMENT, bool ADDS>
INLINE void m64n64k16(float (&sums)[32], const u32 (&a)[4], u64 b) {
#define WGMMA_OF_REGISTERS(MODE, SCALE_SUMS) \
  WGMMA_16_BITS(SCALE_SUMS, "m64n64k16", "{" OPERANDS_0_TO_31 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, 0;\n}" \
                : SUMS_32(MODE, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (ADDS) { WGMMA_OF_REGISTERS("+f", "1"); }
  else { WGMMA_OF_REGISTERS("=f", "0"); }
}

// sums += a b^T.
template <codec::Element ELEMENT>
INLINE void m64n64k16(float (&sums)[32], u64 a, u64 b) {
  WGMMA_16_BITS("1", "m64n64k16", "{" OPERANDS_0_TO_31 "}, %32, %33, adds, 1, 1, 0, 0;\n}"
                : SUMS_32("+f", 0) : "l"(a), "l"(b));
}

// sums = a b, or += if `adds`, with b MN-major. Either way the sums must have been given values.
template <codec::Element ELEMENT>
INLINE void m64n256k16(float (&sums)[128], u64 a, u64 b, bool adds) {
  WGMMA_16_BITS("%130", "m64n256k16", "{" OPERANDS_0_TO_127 "}, %128, %129, adds, 1, 1, 0, 1;\n}"
                : SUMS_32("+f", 0), SUMS_32("+f", 32), SUMS_32("+f", 64), SUMS_32("+f", 96)
                : "l"(a), "l"(b), "r"(static_cast<u32>(adds)));
}

// sums += a^T b^T: that is, with a MN-major.
template <codec::Element ELEMENT>
INLINE void m64n32k16_transposed_a(float (&sums)[16], u64 a, u64 b) {
  WGMMA_16_BITS("1", "m64n32k16", "{" OPERANDS_0_TO_15 "}, %16, %17, adds, 1, 1, 1, 0;\n}"
                : SUMS_16("+f", 0) : "l"(a), "l"(b));
}

// sums = a b, or += with ADDS, with b MN-major and 128 or 192 wide.
template <codec::Element ELEMENT, bool ADDS, int SUMS>
INLINE void m64k16_transposed_b(float (&sums)[SUMS], const u32 (&a)[4], u64 b) {
  static_assert(SUMS == 64 || SUMS == 96);
#define WGMMA_WIDE(MODE, SCALE_SUMS) \
  if constexpr (SUMS == 64) { \
    WGMMA_16_BITS(SCALE_SUMS, "m64n128k16", "{" OPERANDS_0_TO_63 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, 1;\n}" \
                  : SUMS_32(MODE, 0), SUMS_32(MODE, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  } else { \
    WGMMA_16_BITS(SCALE_SUMS, "m64n192k16", "{" OPERANDS_0_TO_95 "}, {%96, %97, %98, %99}, %100, adds, 1, 1, 1;\n}" \
                  : SUMS_32(MODE, 0), SUMS_32(MODE, 32), SUMS_32(MODE, 64) \
                  : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  }
  if constexpr (ADDS) { WGMMA_WIDE("+f", "1") }
  else { WGMMA_WIDE("=f", "0") }
}

// sums = a b^T, or += with ADDS. The descriptor comes in halves: arithmetic on all 64 bits would leave the uniform
// registers.
template <bool ADDS>
INLINE void m64n64k32_e4m3(float (&sums)[32], const u32* a, u32 b_low, u32 b_high) {
#define WGMMA_E4M3(MODE, SCALE_SUMS) \
  asm volatile("{\n.reg .b64 b;\nmov.b64 b, {%36, %37};\nwgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 " \
               "{" OPERANDS_0_TO_31 "}, {%32, %33, %34, %35}, b, " SCALE_SUMS ", 1, 1;\n}" \
               : SUMS_32(MODE, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (ADDS) WGMMA_E4M3("+f", "1");
  else WGMMA_E4M3("=f", "0");
}

template <bool ADDS>
INLINE void m64n32k32_e4m3(float (&sums)[16], const u32* a, u32 b_low, u32 b_high) {
#define WGMMA_E4M3_NARROW(MODE, SCALE_SUMS) \
  asm volatile("{\n.reg .b64 b;\nmov.b64 b, {%20, %21};\nwgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 " \
               "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, b, " \
               SCALE_SUMS ", 1, 1;\n}" \
               : SUMS_16(MODE, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (ADDS) WGMMA_E4M3_NARROW("+f", "1");
  else WGMMA_E4M3_NARROW("=f", "0");
}
// clang-format on

}  // namespace wgmma
