// The 16-bit operands of both products, and their swizzled lines in shared memory.
#pragma once
#include "include/wgmma.cuh"
#include "sm90/backward/problem.cuh"

constexpr int WARPGROUP = 128;
constexpr int LINE_CHANNELS = 64, LINE_BYTES = 128;
constexpr int ATOM_BYTES = 8 * LINE_BYTES;

// The place of a 16-byte chunk among adjacent lines.
INLINE u32 swizzled(int line, int chunk) { return line * LINE_BYTES + (chunk ^ line % 8) * 16; }

INLINE u32 pack_operands(float low, float high) {
  return OPERAND == codec::FP16 ? codec::pack_fp16(low, high) : codec::pack_bf16(low, high);
}
