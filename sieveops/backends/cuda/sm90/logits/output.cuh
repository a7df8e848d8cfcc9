// Writes logits in the output's type.
#pragma once
#include "sm90/logits/params.cuh"

constexpr int OUT_BYTES = codec::size_of(OUTPUT);
constexpr u32 MINUS_INFINITY = OUT_BYTES == 4 ? 0xff800000 : OUTPUT == codec::BF16 ? 0xff80ff80 : 0xfc00fc00;

// A logit in the output's type, where fp16 saturates.
INLINE u32 rounded(float logit) {
  if constexpr (OUTPUT == codec::FP32) return __float_as_uint(logit);
  if constexpr (OUTPUT == codec::BF16) return codec::pack_bf16(logit, 0);
  return codec::pack_fp16_saturating(logit, logit);
}

INLINE void store_cell(u64 address, u32 bits, bool wanted) {
  if constexpr (OUT_BYTES == 4) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p st.global.b32 [%0], %1;\n}" ::"l"(address), "r"(bits),
                 "r"(+wanted));
  } else {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p st.global.b16 [%0], %1;\n}" ::"l"(address), "r"(bits),
                 "r"(+wanted));
  }
}

// Writes -inf from each row's length to the width. When rows are few, several warps share one.
INLINE void clean_rows(const Params& params, int warp) {
  const u32 rows = params.end_row - params.first_row, warps = gridDim.x * WARPS, parts = max(warps / rows, 1u);
  for (u32 item = warp * gridDim.x + blockIdx.x; item < rows * parts; item += warps) {
    const int row = item / parts, part = item % parts;
    const u64 first = reinterpret_cast<u64>(params.out) + row * params.out_stride;
    const u64 begin = first + static_cast<u64>(view_row(params.batch, params.first_row + row).length) * OUT_BYTES;
    const u64 end = first + params.clean_width * OUT_BYTES;
    for (u64 at = (begin & ~15ull) + (part * 32 + lane_index()) * 16; at < end; at += parts * 512) {
      if (at >= begin && at + 16 <= end) {
        *reinterpret_cast<uint4*>(at) = {MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY};
      } else {
#pragma unroll 1
        for (u64 cell = max(at, begin); cell < min(at + 16, end); cell += OUT_BYTES) {
          store_cell(cell, MINUS_INFINITY, true);
        }
      }
    }
  }
}
