// Keys with four ue8m0 scales, one for each wgmma step of 32 dimensions.
//
// Most writers give a key four equal scales, and it is then scored like any other. Otherwise its dots are multiplied by
// a power of two after each step, which carries them from that step's scale to the next, and at last to the largest.
#pragma once
#include "sm90/logits/params.cuh"

constexpr int STEPS = 4;
constexpr int WIDEST_SPREAD = 96;  // a scale under 2^-96 of its key's largest counts as that, so that no dot overflows

INLINE int exponent_of(u32 scales, int step) { return scales >> 8 * step & 0xff; }

INLINE bool differ(u32 scales) { return scales != __funnelshift_l(scales, scales, 8); }

INLINE int largest_exponent(u32 scales) {
  return max(max(exponent_of(scales, 0), exponent_of(scales, 1)), max(exponent_of(scales, 2), exponent_of(scales, 3)));
}

// What the dots are multiplied by after each step, as four ue8m0 bytes.
INLINE u32 step_factors(u32 scales) {
  const int largest = largest_exponent(scales);
  const auto at = [&](int step) {
    return step < STEPS ? max(exponent_of(scales, step), largest - WIDEST_SPREAD) : largest;
  };
  u32 factors = 0;
#pragma unroll
  for (int step = 0; step < STEPS; ++step) factors |= 127u + at(step) - at(step + 1) << 8 * step;
  return factors;
}
