// quantize_query: makes 8-bit queries with one scale per row and head, and folds the scales into the weights.
//
// Up to 32 lanes share a head, 8 elements each at a time. Heads of up to 256 stay in registers, so a decode step costs
// one round trip to memory; long inputs are bound by bandwidth.
#include "portable/quantize.cuh"

struct Params {
  ScaleRule rule;
  const u8* q;
  const u8* weights;
  u8* out;                                      // contiguous
  float* out_weights;                           // contiguous
  i64 row_stride, head_stride, weights_stride;  // in bytes
  i64 num_vectors;                              // rows times heads
  int heads, dim;
  codec::Element type, weights_type, out_type;
  int lanes_shift;  // log2 of the lanes that share a head
  float scale;
};

extern "C" __global__ void quantize_query(const __grid_constant__ Params params) {
  const int lanes = 1 << params.lanes_shift, first = (threadIdx.x & (lanes - 1)) * CHUNK;
  const i64 own_vector = thread_number() >> params.lanes_shift;
  const i64 vector = min(own_vector, params.num_vectors - 1);  // spare lanes stay for the shuffles
  const i64 row = static_cast<u64>(vector) / params.heads;
  const int head = vector - row * params.heads;
  const u8* q = params.q + row * params.row_stride + head * params.head_stride;
  const codec::Element type = codec::as_float(params.type);
  const auto read = [&](int column) { return codec::decode(load_chunk(q, type, column, params.dim), type); };
  wait_for_inputs();
  allow_next_kernel();

  const u32 weight_bits = load_element(params.weights + row * params.weights_stride, params.weights_type, head);
  Floats floats = read(first);
  float amax = largest_magnitude(floats);
#pragma unroll 1
  for (int column = first + lanes * CHUNK; column < params.dim; column += lanes * CHUNK)
    amax = fmaxf(amax, largest_magnitude(read(column)));
  const float scale = params.rule.scale_for(largest_among(amax, lanes), codec::FP32);
  if (own_vector != vector) return;

  if (first == 0)
    params.out_weights[vector] = codec::decode_element(weight_bits, params.weights_type) * params.scale * scale;
#pragma unroll 1
  for (int column = first; column < params.dim; column += lanes * CHUNK) {
    if (column != first) floats = read(column);
    divide(floats, scale, params.rule.is_power_of_two);
    store_elements(params.out + vector * params.dim, column, params.dim, codec::encode(floats, params.out_type));
  }
}
