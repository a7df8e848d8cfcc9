// Writes a row's statistics, and an unsplit row's output straight from the block's registers.
#pragma once
#include "sm90/attention/many_heads/shared.cuh"
#include "sm90/attention/softmax.cuh"

// What a head's sums are multiplied by. An empty head gives 0 whatever its sink.
INLINE float output_factor(const Params& params, int head, const HeadSummary& summary) {
  const float share = params.sink ? share_beside_sink(params.sink[head], summary.reference, summary.total) : 1.0f;
  return summary.total == 0.0f ? 0.0f : __fdividef(share, summary.total);
}

INLINE void write_statistics(const Params& params, int row, int head, const HeadSummary& summary) {
  const i64 cell = static_cast<i64>(row) * params.heads + head;
  if (params.lse) params.lse[cell] = log_sum_exp(summary.reference, summary.total);
  if (params.max) params.max[cell] = summary.max * LN_2;
}

// Writes the statistics of a score thread's two heads, for an unsplit row, and returns their output's factors.
INLINE float2 finish_heads(const Params& params, const Task& task, const Softmax& softmax, int warp) {
  float factors[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const HeadSummary summary = softmax.summary(i);
    const int head = task.first_head + warp * 16 + i * 8 + lane_index() / 4;
    if (head >= params.heads || lane_index() % 4) continue;
    write_statistics(params, task.row, head, summary);
    factors[i] = output_factor(params, head, summary);
  }
  return {factors[0], factors[1]};
}

// A value warp of an unsplit row turns its 16 heads by 256 dimensions into whole lines, in its group of a spent stage.
INLINE void write_sums(const Params& params, const Task& task, u32 stage, const float (&sums)[128], float2 factors,
                       int warp) {
  constexpr int ROW_BYTES = GROUP_BYTES / 16;
  const int lane = lane_index(), first = task.first_head + warp % 4 * 16;
  const u32 group = stage + warp * GROUP_BYTES, own = group + lane % 16 * ROW_BYTES + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
  for (int step = 0; step < 16; ++step) {
    const auto pair = [&](int i) {
      const float factor = i % 2 ? factors.y : factors.x;
      return pack_elements(sums[step * 8 + 2 * i] * factor, sums[step * 8 + 2 * i + 1] * factor);
    };
    matrix::store((own ^ step % 4 * 32) + step / 4 * LINE_BYTES, pair(0), pair(1), pair(2), pair(3));
  }
  __syncwarp();
  u16* out = params.out.at(task.row, first) + warp / 4 * 256 + lane * 8;
#pragma unroll 1
  for (int row = 0; row < 16; row += 4) {
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      chunks[i] = memory::load_shared(group + (row + i) * ROW_BYTES + (lane ^ (row + i) % 8) * 16);
#pragma unroll
    for (int i = 0; i < 4; ++i, out += params.out.head_stride)
      if (first + row + i < params.heads) *reinterpret_cast<uint4*>(out) = chunks[i];
  }
  __syncwarp();
}
