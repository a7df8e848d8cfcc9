// The rule by which every writer chooses a scale and divides by it.
#pragma once
#include "portable/chunks.cuh"

constexpr float AMAX_FLOOR = 1e-4f;

INLINE float largest_magnitude(const Floats& floats) {
  float amax = 0.0f;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) amax = fmaxf(amax, fabsf(floats.at[i]));
  return amax;
}

// The scale, as stored, of the values that `lanes` adjacent lanes hold. That is a power of two, and whole warps call.
INLINE float choose_scale(float lane_amax, int lanes, codec::Element value_type, codec::Element scale_type) {
  float amax = fmaxf(lane_amax, AMAX_FLOOR);
  for (int distance = 1; distance < lanes; distance *= 2)
    amax = fmaxf(amax, __shfl_xor_sync(FULL_WARP, amax, distance));
  // 448 is 1.75 x 2^8, so a mantissa above 1.75 must carry into the exponent.
  if (value_type == codec::E4M3) return __uint_as_float((((__float_as_uint(amax) + 0x1fffff) >> 23) - 8) << 23);
  return codec::decode_element(codec::encode_element(__fdiv_rn(amax, 127.0f), scale_type), scale_type);
}

INLINE void divide(Floats& floats, float scale, bool is_chosen_power_of_two) {
  if (is_chosen_power_of_two) {
    const float reciprocal = __uint_as_float((254u << 23) - __float_as_uint(scale));
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] *= reciprocal;
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] = __fdiv_rn(floats.at[i], scale);
  }
}
