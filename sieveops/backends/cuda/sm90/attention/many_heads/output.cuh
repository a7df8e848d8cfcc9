// Writes a block's results: straight from its registers, or merged over the cluster through its shared memory.
#pragma once
#include "sm90/attention/many_heads/shared.cuh"
#include "sm90/attention/softmax.cuh"

constexpr int PARTIAL_STRIDE = VALUE_DIM + 8;  // spreads the heads over the banks

// A split row's summaries replace its queries' rope.
INLINE HeadSummary* summary_of(Shared& shared, int head) {
  return reinterpret_cast<HeadSummary*>(shared.query_rope) + head;
}

INLINE float* partial_of(Shared& shared, int head) {
  return reinterpret_cast<float*>(shared.stages) + head * PARTIAL_STRIDE;
}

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
INLINE float output_factor(const Params& params, int head, const HeadSummary& summary) {
  const float share = params.sink ? share_beside_sink(params.sink[head], summary.reference, summary.total) : 1.0f;
  return summary.total == 0.0f ? 0.0f : __fdividef(share, summary.total);
}

INLINE void write_statistics(const Params& params, int row, int head, const HeadSummary& summary) {
  const i64 cell = static_cast<i64>(row) * params.heads + head;
  if (params.lse) params.lse[cell] = (summary.reference + __log2f(summary.total)) * LN_2;
  if (params.max) params.max[cell] = summary.max * LN_2;
}

// Writes the statistics of a score thread's two heads, for an unsplit row, and returns their output's factors.
INLINE float2 finish_heads(const Params& params, const Work& work, const Softmax& softmax, int warp) {
  float factors[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const HeadSummary summary = {softmax.reference[i], quad_sum(softmax.total[i]), quad_max(softmax.max[i])};
    const int head = work.first_head + warp * 16 + i * 8 + lane_index() / 4;
    if (head >= params.heads || lane_index() % 4) continue;
    write_statistics(params, work.row, head, summary);
    factors[i] = output_factor(params, head, summary);
  }
  return {factors[0], factors[1]};
}

// A value warp of an unsplit row turns its 16 heads by 256 dimensions into whole lines, in its group of a spent stage.
INLINE void write_sums(const Params& params, const Work& work, u32 stage, const float (&sums)[128], float2 factors,
                       int warp) {
  constexpr int ROW_BYTES = GROUP_BYTES / 16;
  const int lane = lane_index(), first = work.first_head + warp % 4 * 16;
  const u32 group = stage + warp * GROUP_BYTES, own = group + lane % 16 * ROW_BYTES + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
  for (int step = 0; step < 16; ++step) {
    const auto pair = [&](int i) {
      const float factor = i % 2 ? factors.y : factors.x;
      return pack_elements(sums[step * 8 + 2 * i] * factor, sums[step * 8 + 2 * i + 1] * factor);
    };
    store_matrices((own ^ step % 4 * 32) + step / 4 * LINE_BYTES, pair(0), pair(1), pair(2), pair(3));
  }
  __syncwarp();
  u16* out = params.out.at(work.row, first) + warp / 4 * 256 + lane * 8;
#pragma unroll 1
  for (int row = 0; row < 16; row += 4) {
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      chunks[i] = load_shared_chunk(group + (row + i) * ROW_BYTES + (lane ^ (row + i) % 8) * 16);
#pragma unroll
    for (int i = 0; i < 4; ++i, out += params.out.head_stride)
      if (first + row + i < params.heads) *reinterpret_cast<uint4*>(out) = chunks[i];
  }
  __syncwarp();
}

INLINE void store_partial(Shared& shared, const float (&sums)[128], int warp) {
#pragma unroll
  for (int i = 0; i < 128; i += 2) {
    float* head = partial_of(shared, warp % 4 * 16 + i / 2 % 2 * 8 + lane_index() / 4);
    *reinterpret_cast<float2*>(head + warp / 4 * 256 + key_of_score(i)) = {sums[i], sums[i + 1]};
  }
}

// A warp takes one head at a time, and several blocks' sums at once. Every warp of the cluster calls this.
INLINE void merge_and_write(const Params& params, const Work& work, Shared& shared, int warp) {
  constexpr int CHUNKS = VALUE_DIM / 128, RANKS = 3;
  const int lane = lane_index(), splits = params.splits, heads = min(HEADS, params.heads - work.first_head);
  publish_shared_memory();
#pragma unroll 1
  for (int local_head = warp * splits + work.split; local_head < heads; local_head += splits * (THREADS / 32)) {
    float4 own = {Softmax::LOWEST, 0.0f, -infinity(), 0.0f}, parts[RANKS][CHUNKS] = {};
    if (lane % 16 < splits) own = load_from_block(summary_of(shared, local_head), lane % 16);
    const auto load_parts = [&](int first) {
#pragma unroll
      for (int i = 0; i < RANKS * CHUNKS; ++i)
        if (first + i / CHUNKS < splits)
          parts[i / CHUNKS][i % CHUNKS] =
              load_from_block(partial_of(shared, local_head) + i % CHUNKS * 128 + lane * 4, first + i / CHUNKS);
    };
    load_parts(0);
    HeadSummary merged = {own.x, 0.0f, own.z};
#pragma unroll
    for (int step = 1; step < 16; step *= 2) {
      merged.reference = fmaxf(merged.reference, __shfl_xor_sync(FULL_WARP, merged.reference, step));
      merged.max = fmaxf(merged.max, __shfl_xor_sync(FULL_WARP, merged.max, step));
    }
    const float weight = fast_exp2(own.x - merged.reference);
    merged.total = own.y * weight;
#pragma unroll
    for (int step = 1; step < 16; step *= 2) merged.total += __shfl_xor_sync(FULL_WARP, merged.total, step);
    const int head = work.first_head + local_head;
    const float factor = output_factor(params, head, merged);
    if (lane == 0) write_statistics(params, work.row, head, merged);

    float4 sums[CHUNKS] = {};
#pragma unroll 1
    for (int first = 0; first < splits; first += RANKS) {
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) {
        if (first + rank >= splits) break;
        const float share = __shfl_sync(FULL_WARP, weight, first + rank);
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i) {
          const float4 sum = sums[i], part = parts[rank][i];
          sums[i] = {sum.x + share * part.x, sum.y + share * part.y, sum.z + share * part.z, sum.w + share * part.w};
        }
      }
      load_parts(first + RANKS);
    }
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i)
      *reinterpret_cast<uint2*>(params.out.at(work.row, head) + i * 128 + lane * 4) = {
          pack_elements(sums[i].x * factor, sums[i].y * factor), pack_elements(sums[i].z * factor, sums[i].w * factor)};
  }
  // A block's shared memory must outlive the others' reads, whose values have all arrived by now.
  cluster_arrive_relaxed();
  cluster_wait();
}
