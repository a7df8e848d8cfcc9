// merge_partials: joins attention results over disjoint key sets by a running softmax over their lses.
//
// A thread takes 8 elements of one row and head, and has the loads of PARTS_AT_ONCE parts in flight. It reads before it
// writes, so the output may be one of the parts. Bandwidth bounds it.
#include "portable/chunks.cuh"

struct Params {
  const u8* outs;
  const float* lses;
  const float* sink;  // may be null
  u8* out;
  float* out_lse;                            // contiguous
  i64 part_stride, row_stride, head_stride;  // in bytes
  i64 out_row_stride, out_head_stride;       // in bytes
  i64 lse_part_stride, lse_row_stride;
  i64 num_vectors;  // rows times heads
  int parts, heads, dim;
};

// Rows that are whole aligned chunks need no test between their loads.
INLINE Packed load_part(const u8* row, int column, int dim) {
  if constexpr (!ALIGNED) return load_chunk(row, TYPE, column, dim);
  const uint4* quads = reinterpret_cast<const uint4*>(row + column * codec::size_of(TYPE));
  const uint4 low = quads[0], high = TYPE == codec::FP32 ? quads[1] : uint4{};
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

extern "C" __global__ void merge_partials(const __grid_constant__ Params params) {
  const u32 chunks = ceil_div(params.dim, CHUNK);
  const u64 vector = thread_number() / chunks, row = vector / params.heads;
  const int column = (thread_number() - vector * chunks) * CHUNK, head = vector - row * params.heads;
  const u8* outs = params.outs + row * params.row_stride + head * params.head_stride;
  const float* lses = params.lses + row * params.lse_row_stride + head;
  wait_for_inputs();
  allow_next_kernel();
  if (vector >= params.num_vectors) return;

  const float sink = params.sink ? params.sink[head] : -infinity();
  float peak = -infinity(), total = 0.0f;
  Floats sum = {};
#pragma unroll 1
  for (int first = 0; first < params.parts; first += PARTS_AT_ONCE) {
    Packed packed[PARTS_AT_ONCE] = {};
    float lse[PARTS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < PARTS_AT_ONCE; ++i) {
      const bool exists = first + i < params.parts;
      lse[i] = exists ? lses[(first + i) * params.lse_part_stride] : -infinity();
      if (exists) packed[i] = load_part(outs + (first + i) * params.part_stride, column, params.dim);
    }
    float new_peak = peak;
#pragma unroll
    for (int i = 0; i < PARTS_AT_ONCE; ++i) new_peak = isfinite(lse[i]) ? fmaxf(new_peak, lse[i]) : new_peak;
    const float kept = new_peak == peak ? 1.0f : expf(peak - new_peak);
    peak = new_peak;
    total *= kept;
#pragma unroll
    for (int j = 0; j < CHUNK; ++j) sum.at[j] *= kept;
#pragma unroll
    for (int i = 0; i < PARTS_AT_ONCE; ++i) {
      const bool is_present = isfinite(lse[i]);
      const float share = is_present ? expf(lse[i] - peak) : 0.0f;
      const Floats floats = codec::decode(is_present ? packed[i] : Packed{}, TYPE);
      total += share;
#pragma unroll
      for (int j = 0; j < CHUNK; ++j) sum.at[j] += share * floats.at[j];
    }
  }

  const float factor = total > 0.0f ? 1.0f / (total + expf(sink - peak)) : 0.0f;
#pragma unroll
  for (int j = 0; j < CHUNK; ++j) sum.at[j] *= factor;
  u8* out = params.out + row * params.out_row_stride + head * params.out_head_stride;
  store_chunk(out, TYPE, column, params.dim, codec::encode(sum, TYPE));
  if (column == 0) params.out_lse[vector] = peak + logf(total);
}
