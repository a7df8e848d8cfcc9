// The rules by which writers choose a scale and divide by it.
#pragma once
#include "portable/chunks.cuh"

// A `Codec` that computes its scales. They come back as they will be stored.
struct ScaleRule {
  float amax_floor;
  float largest;  // element
  int is_power_of_two;

  // A mantissa above that of the largest element carries into the exponent.
  INLINE float power_of_two_for(float amax) const {
    const u32 offset = __float_as_uint(1.0f) + 0x7fffff - __float_as_uint(largest);
    return __uint_as_float((__float_as_uint(fmaxf(amax, amax_floor)) + offset) & 0x7f800000);
  }

  INLINE float ratio_for(float amax, codec::Element type) const {
    return codec::decode_element(codec::encode_element(__fdiv_rn(fmaxf(amax, amax_floor), largest), type), type);
  }

  INLINE float scale_for(float amax, codec::Element type) const {
    return is_power_of_two ? power_of_two_for(amax) : ratio_for(amax, type);
  }
};

INLINE float largest_magnitude(const Floats& floats) {
  float amax = 0.0f;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) amax = fmaxf(amax, fabsf(floats.at[i]));
  return amax;
}

// Over `lanes` adjacent lanes. That is a power of two, and whole warps call.
INLINE float largest_among(float amax, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2)
    amax = fmaxf(amax, __shfl_xor_sync(FULL_WARP, amax, distance));
  return amax;
}

INLINE float reciprocal_of_power_of_two(float scale) { return __uint_as_float((254u << 23) - __float_as_uint(scale)); }

INLINE void divide(Floats& floats, float scale, bool is_chosen_power_of_two) {
  if (is_chosen_power_of_two) {
    const float reciprocal = reciprocal_of_power_of_two(scale);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] *= reciprocal;
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = __fdiv_rn(floats.at[i], scale);
  }
}
