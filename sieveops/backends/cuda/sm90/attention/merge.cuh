// Merges the fp32 partial results of a cluster's blocks through distributed shared memory, and writes the output.
#pragma once
#include "sm90/attention/softmax.cuh"

template <int HEADS>
struct Partial {
  static constexpr int STRIDE = VALUE_DIM + 8;  // spreads the heads over the banks
  alignas(16) float sums[HEADS][STRIDE];
  HeadSummary summaries[HEADS];
};

INLINE float4 load_from_block(const void* local, u32 rank) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address_in_block(shared_address(local), rank))
               : "memory");
  return value;
}

// A cluster barrier that orders shared memory alone, which spares it a fence over the whole GPU.
INLINE void publish_shared_memory() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive_relaxed();
  cluster_wait();
#else
  cluster_sync();
#endif
}

// What a head's sums are multiplied by. An empty head gives 0 whatever its sink.
INLINE float output_factor(const Params& params, int head, float reference, float total) {
  const float sink = params.sink ? fast_exp2(params.sink[head] * LOG2_E - reference) : 0.0f;
  return total == 0.0f ? 0.0f : __fdividef(1.0f, total + sink);
}

INLINE void write_statistics(const Params& params, int row, int head, const HeadSummary& summary) {
  const i64 cell = static_cast<i64>(row) * params.heads + head;
  if (params.lse) params.lse[cell] = (summary.reference + __log2f(summary.total)) * LN_2;
  if (params.max) params.max[cell] = summary.max * LN_2;
}

// A warp takes CHUNKS x 128 dimensions of one head at a time, with the loads from up to RANKS blocks all in flight.
template <int RANKS, int CHUNKS, int HEADS>
INLINE void merge_pieces(const Params& params, const Work& work, const Partial<HEADS>& partial, int warp, int warps) {
  constexpr int PIECES = VALUE_DIM / (128 * CHUNKS);
  const int lane = lane_index(), splits = params.splits, pieces = min(HEADS, params.heads - work.first_head) * PIECES;
  for (int piece = work.split * warps + warp; piece < pieces; piece += splits * warps) {
    const int local_head = piece / PIECES, head = work.first_head + local_head;
    const int dim = piece % PIECES * CHUNKS * 128 + lane * 4;
    float4 own = {Softmax::LOWEST, 0.0f, -infinity(), 0.0f};
    if (lane % RANKS < splits) own = load_from_block(&partial.summaries[local_head], lane % RANKS);
    float4 parts[RANKS][CHUNKS] = {};
#pragma unroll
    for (int i = 0; i < RANKS * CHUNKS; ++i)
      if (i / CHUNKS < splits)
        parts[i / CHUNKS][i % CHUNKS] = load_from_block(&partial.sums[local_head][dim + i % CHUNKS * 128], i / CHUNKS);

    HeadSummary merged = {own.x, 0.0f, own.z};
#pragma unroll
    for (int step = 1; step < RANKS; step *= 2) {
      merged.reference = fmaxf(merged.reference, __shfl_xor_sync(FULL_WARP, merged.reference, step));
      merged.max = fmaxf(merged.max, __shfl_xor_sync(FULL_WARP, merged.max, step));
    }
    const float weight = fast_exp2(own.x - merged.reference);
    merged.total = own.y * weight;
#pragma unroll
    for (int step = 1; step < RANKS; step *= 2) merged.total += __shfl_xor_sync(FULL_WARP, merged.total, step);
    const float factor = output_factor(params, head, merged.reference, merged.total);
    if (dim == 0) write_statistics(params, work.row, head, merged);

#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      float4 sum = {};
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) {
        const float share = __shfl_sync(FULL_WARP, weight, rank);
        const float4 part = parts[rank][chunk];
        sum = {sum.x + share * part.x, sum.y + share * part.y, sum.z + share * part.z, sum.w + share * part.w};
      }
      *reinterpret_cast<uint2*>(params.out.at(work.row, head) + dim + chunk * 128) = {
          pack_elements(sum.x * factor, sum.y * factor), pack_elements(sum.z * factor, sum.w * factor)};
    }
  }
}

// Every warp of the cluster that has not exited calls this once it has written its share of `partial`.
template <int HEADS>
INLINE void merge_and_write(const Params& params, const Work& work, const Partial<HEADS>& partial, int warp, int warps) {
  publish_shared_memory();
  if (params.splits <= 2) merge_pieces<2, 4>(params, work, partial, warp, warps);
  else if (params.splits <= 4) merge_pieces<4, 4>(params, work, partial, warp, warps);
  else if (params.splits <= 8) merge_pieces<8, 2>(params, work, partial, warp, warps);
  else merge_pieces<16, 1>(params, work, partial, warp, warps);
  // A block's shared memory must outlive the others' reads, whose values have all arrived by now.
  cluster_arrive_relaxed();
  cluster_wait();
}
