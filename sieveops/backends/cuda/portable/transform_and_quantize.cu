// quantize_query with a rotation, the Hadamard transform or the rounding to MXFP4.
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
  codec::Element weights_type, out_type;
  int mxfp4_lanes;  // that share a scale; 0 for no such rounding
  float scale;
};

INLINE void round_to_mxfp4(const Params& params, Floats& chunk) {
  const float amax = largest_among(largest_magnitude(chunk), params.mxfp4_lanes);
  const float scale = params.mxfp4.power_of_two_for(amax), reciprocal = reciprocal_of_power_of_two(scale);
#pragma unroll
  for (float& x : chunk.at) x = codec::round_to_e2m1(x * reciprocal) * scale;
}

extern "C" __global__ __launch_bounds__(LARGEST_TEAM) void transform_and_quantize(
    const __grid_constant__ Params params) {
  const Vectors& vectors = params.vectors;
  const Team team(vectors);
  const codec::Element weights_type = codec::as_float(params.weights_type);
  const u8* weights = params.weights + team.row * params.weights_stride;
  if constexpr (PREFETCHES) memory::prefetch(weights + team.first_head * codec::size_of(weights_type));
  Chunks chunks;
  u32 weight_bits[AT_ONCE];
  load_transformed<false>(vectors, params.steps, team, chunks, [&] {
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index)
      weight_bits[index] = load_element(weights, weights_type, min(team.head(index), vectors.heads - 1));
  });

  float amaxes[AT_ONCE];
#pragma unroll
  for (int index = 0; index < AT_ONCE; ++index) {
    if (params.mxfp4_lanes) round_to_mxfp4(params, chunks[index]);
    amaxes[index] = largest_magnitude(chunks[index]);
  }
  team.reduce(amaxes, [](float left, float right) { return fmaxf(left, right); });
  if (team.column >= vectors.width) return;

  // Written once for each type, the usual one has no branch inside.
  const auto write = [&](codec::Element type) {
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index) {
      const i64 vector = team.row * vectors.heads + team.head(index);
      const bool is_power_of_two = type == codec::E4M3;
      const float scale = is_power_of_two ? params.rule.power_of_two_for(amaxes[index])
                                          : params.rule.ratio_for(amaxes[index], codec::FP32);
      divide(chunks[index], scale, is_power_of_two);
      const Packed packed = codec::encode(chunks[index], type);
      const float weight = codec::decode_element(weight_bits[index], weights_type) * params.scale * scale;
      u8* out = params.out + vector * vectors.width;
      if (!team.has(index)) continue;
      if (team.column == 0) params.out_weights[vector] = weight;
      if constexpr (ALIGNED) *reinterpret_cast<uint2*>(out + team.column) = {packed.words[0], packed.words[1]};
      else store_elements(out, team.column, vectors.width, packed);
    }
  };
  if (params.out_type == codec::E4M3) write(codec::E4M3);
  else write(codec::INT8);
}
