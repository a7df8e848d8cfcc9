// Writes a row's statistics, and an unsplit row's output straight from the block's registers.
#pragma once
#include "sm90/attention/many_heads/shared.cuh"
#include "sm90/attention/softmax.cuh"

// What a head's sums are multiplied by. An empty head gives 0 whatever its sink.
INLINE float output_factor(const Output& output, int head, const HeadSummary& summary) {
  const float share = output.sink() ? share_beside_sink(output.sink()[head], summary.reference, summary.total) : 1.0f;
  return summary.total == 0.0f ? 0.0f : __fdividef(share, summary.total);
}

INLINE void write_statistics(const Params& params, const Output& output, int row, int head,
                             const HeadSummary& summary) {
  const i64 cell = static_cast<i64>(row) * params.heads + head;
  if (output.lse()) output.lse()[cell] = log_sum_exp(summary.reference, summary.total);
  if (output.max()) output.max()[cell] = summary.max * LN_2;
}

// Writes the statistics of a score thread's two heads, for an unsplit row, and returns their output's factors.
INLINE float2 finish_heads(const Params& params, const Task& task, const Softmax& softmax, int warp) {
  const Output output = output_of(params, task);
  float factors[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const HeadSummary summary = softmax.summary(i);
    const auto [row, head] = row_and_head(params, task.row, task.first_head + warp * 16 + i * 8 + lane_index() / 4);
    if (head >= params.heads || lane_index() % 4) continue;
    write_statistics(params, output, GROUPED ? row : output.row, head, summary);
    factors[i] = output_factor(output, head, summary);
  }
  return {factors[0], factors[1]};
}

// A key's weight is 0 in the rows that did not pick it, yet its NaN or infinity would reach their sums. So a group with
// such a result is given up, and its rows are done again one by one. `lines` has a warp's 16 heads from `first` on.
INLINE void write_group_sums(const Params& params, int group, int first, u32 lines, int half) {
  constexpr u32 EXPONENTS = OPERAND == codec::FP16 ? 0x7c007c00 : 0x7f807f80, SIGNS = 0x80008000;
  const auto overflowed = [](u32 pair) { return (pair & EXPONENTS) + (SIGNS - EXPONENTS); };
  const int lane = lane_index();
  u32 carries = 0;
#pragma unroll 4
  for (int line = 0; line < 16; ++line) {
    const auto [row, head] = row_and_head(params, group, first + line);
    const uint4 chunk = memory::load_shared(lines + line * (GROUP_BYTES / 16) + (lane ^ line % 8) * 16);
    carries |= overflowed(chunk.x) | overflowed(chunk.y) | overflowed(chunk.z) | overflowed(chunk.w);
    if (head < params.heads) *reinterpret_cast<uint4*>(params.out.at(row, head) + half * 256 + lane * 8) = chunk;
  }
  const Groups& groups = params.groups;
  const int rows = GROUP_HEADS >> groups.head_shift;
  if (__any_sync(FULL_WARP, carries & SIGNS) && lane == 0 && !atomicExch(&groups.given_up[group], 1))
    append_run(groups.direct_list, group * rows, rows);
  __syncwarp();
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
      return codec::pack<OPERAND>(sums[step * 8 + 2 * i] * factor, sums[step * 8 + 2 * i + 1] * factor);
    };
    matrix::store((own ^ step % 4 * 32) + step / 4 * LINE_BYTES, pair(0), pair(1), pair(2), pair(3));
  }
  __syncwarp();
  if constexpr (GROUPED) return write_group_sums(params, task.row, first, group, warp / 4);
  const Output output = output_of(params, task);
  u16* out = output.at(first) + warp / 4 * 256 + lane * 8;
#pragma unroll 1
  for (int row = 0; row < 16; row += 4) {
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      chunks[i] = memory::load_shared(group + (row + i) * ROW_BYTES + (lane ^ (row + i) % 8) * 16);
#pragma unroll
    for (int i = 0; i < 4; ++i, out += output.head_stride())
      if (first + row + i < params.heads) *reinterpret_cast<uint4*>(out) = chunks[i];
  }
  __syncwarp();
}
