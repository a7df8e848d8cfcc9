// quantize_query with a rotation, the Hadamard transform or the rounding to MXFP4, whose scales each cover MXFP4_LANES.
#include "portable/quantize.cuh"
#include "portable/steps.cuh"

struct Params {
  Vectors vectors;
  Steps steps;
  ScaleRule rule, mxfp4;
  const u8* weights;
  u8* out;             // contiguous
  float* out_weights;  // contiguous
  i64 weights_stride;  // in bytes
  float scale;
};

INLINE void round_to_mxfp4(const ScaleRule& rule, Floats& chunk) {
  const float scale = rule.power_of_two_for(largest_among(largest_magnitude(chunk), MXFP4_LANES));
  const float reciprocal = reciprocal_of_power_of_two(scale);
#pragma unroll
  for (float& x : chunk.at) x = codec::round_to_e2m1(x * reciprocal) * scale;
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void transform_and_quantize(const __grid_constant__ Params params) {
  const Team team(params.vectors);
  const u8* weights = params.weights + team.row * params.weights_stride;
  const i64 first_vector = team.row * params.vectors.heads;
  memory::prefetch_if(weights + team.first_head * codec::size_of(WEIGHTS_TYPE), team.has(team.first_head));

  const auto load_weight = [&](int head) { return team.has(head) ? load_element(weights, WEIGHTS_TYPE, head) : 0; };
  const auto quantize = [&](int head, Floats chunk, u32 weight) {
    if constexpr (MXFP4_LANES > 0) round_to_mxfp4(params.mxfp4, chunk);
    const float amax = reduce_over_team(largest_magnitude(chunk), [](float x, float y) { return fmaxf(x, y); });
    constexpr bool IS_POWER_OF_TWO = OUT_TYPE == codec::E4M3;
    const float scale = IS_POWER_OF_TWO ? params.rule.power_of_two_for(amax) : params.rule.ratio_for(amax, codec::FP32);
    divide(chunk, scale, IS_POWER_OF_TWO);
    const Packed packed = codec::encode(chunk, OUT_TYPE);
    const float folded = codec::decode_element(weight, WEIGHTS_TYPE) * params.scale * scale;
    if (!team.has(head) || !team.is_before(WIDTH)) return;

    if (team.column == 0) params.out_weights[first_vector + head] = folded;
    u8* out = params.out + (first_vector + head) * WIDTH;
    if constexpr (ALIGNED) store_aligned<CHUNK>(out + team.column, packed);
    else store_elements(out, team.column, WIDTH, packed);
  };
  for_each_transformed(params.vectors, params.steps, team, load_weight, quantize);
}
