// pool: a softmax-weighted mean of each group's rows, channel by channel.
//
// A thread keeps a running softmax for 8 channels of one group. A wide group is dealt among `ways` lanes, which join by
// shuffles; that follows the width alone, so a group's bits do not depend on the batch. A decode step costs two round
// trips to memory, and many groups are bound by bandwidth. ALIGNED says that every chunk is whole and aligned to 16
// bytes.
#include "portable/chunks.cuh"

constexpr int IN_FLIGHT = 4;  // items

struct Table {
  const u8* base;  // null if absent
  i64 stride;      // in bytes
  codec::Element element;

  INLINE Packed load(i64 row, int first, int dim, bool wanted) const {
    if constexpr (!ALIGNED) return base && wanted ? load_chunk(base + row * stride, element, first, dim) : Packed{};
    // With no branch between them, a thread's loads are all in flight at once.
    const uint4* const quads = reinterpret_cast<const uint4*>(base + row * stride + first * codec::size_of(element));
    uint4 low = {}, high = {};
    if (base && wanted) low = quads[0];
    if (base && wanted && element == codec::FP32) high = quads[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
};

struct Params {
  Table values, gates, bias;
  const int* indices;
  u8* out;
  i64 indices_stride, out_stride;  // the second is in bytes
  i64 num_groups;
  u32 num_tokens;
  int width, dim;
  int ways;  // a power of two, at most 32
};

struct Softmax {
  float peak = -infinity(), total = 0, weighted = 0;

  // Adds `other_total` and `other_weighted`, which were summed under `other_peak`. A peak of -inf adds nothing.
  INLINE void add(float other_peak, float other_total, float other_weighted) {
    if (other_peak == -infinity()) return;
    const bool rises = other_peak > peak;
    const float lower = fast_exp2(-fabsf(other_peak - peak) * LOG2_E), decay = rises ? lower : 1,
                share = rises ? 1 : lower;
    peak = fmaxf(peak, other_peak);
    total = total * decay + other_total * share;
    weighted = weighted * decay + other_weighted * share;
  }
};

extern "C" __global__ void pool(const __grid_constant__ Params params) {
  const u32 chunks = ceil_div<u32>(params.dim, CHUNK), way = threadIdx.x & params.ways - 1;
  const u64 task = thread_number() >> __ffs(params.ways) - 1;
  const i64 group = task / chunks;
  const int first = (task - group * chunks) * CHUNK, width = group < params.num_groups ? params.width : 0;
  wait_for_inputs();
  allow_next_kernel();

  Softmax sums[CHUNK];
  for (i64 item = way; item < width; item += IN_FLIGHT * params.ways) {
    u32 tokens[IN_FLIGHT];
    Packed values[IN_FLIGHT], gates[IN_FLIGHT], biases[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const i64 own = item + i * params.ways;
      tokens[i] = own < width ? params.indices[group * params.indices_stride + own] : -1;
      biases[i] = params.bias.load(own, first, params.dim, own < width);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      values[i] = params.values.load(tokens[i], first, params.dim, tokens[i] < params.num_tokens);
      gates[i] = params.gates.load(tokens[i], first, params.dim, tokens[i] < params.num_tokens);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (tokens[i] >= params.num_tokens) continue;
      const Floats value = codec::decode(values[i], params.values.element);
      const Floats gate = codec::decode(gates[i], params.gates.element);
      const Floats bias = codec::decode(biases[i], params.bias.element);
#pragma unroll
      for (int channel = 0; channel < CHUNK; ++channel)
        sums[channel].add(gate.at[channel] + bias.at[channel], 1, value.at[channel]);
    }
  }
  for (int distance = 1; distance < params.ways; distance *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(FULL_WARP, value, distance); };
#pragma unroll
    for (Softmax& own : sums) own.add(other(own.peak), other(own.total), other(own.weighted));
  }
  if (way != 0 || group >= params.num_groups) return;
  Floats pooled;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) pooled.at[i] = sums[i].total == 0 ? 0 : sums[i].weighted / sums[i].total;
  const codec::Element element = params.values.element;
  store_chunk(params.out + group * params.out_stride, element, first, params.dim, codec::encode(pooled, element));
}
