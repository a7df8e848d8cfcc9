// The sum warpgroup: it adds up a task's query gradients, as channels by heads, and saves each tile's factors.
#pragma once
#include "include/block.cuh"
#include "include/matrix.cuh"
#include "include/memory.cuh"
#include "include/registers.cuh"
#include "sm90/backward/queries/shared.cuh"

constexpr int SUM_BARRIER = 1;
constexpr int TASK_PIECES = HEADS / PIECE_HEADS;
using Sums = float[PANELS][HEADS / 2];

INLINE void issue_sums(Sums& sums, const Shared& shared, u32 stage) {
  const u64 keys = describe_panel(stage), gradients = describe_panel(shared_address(shared.factors));
  wgmma::fence();
#pragma unroll
  for (int step = 0; step < TILE / 16; ++step) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      wgmma::m64n32k16_transposed_a<OPERAND>(sums[panel], keys + (panel * PANEL_BYTES + step * 2 * ATOM_BYTES) / 16,
                                             gradients + step * 2);
  }
  wgmma::commit();
}

// A warp's 16 keys of a tile, turned so that a quad has a key.
struct WarpFactors {
  u32 words[TASK_PIECES][2][4];

  INLINE WarpFactors(const Shared& shared, int warp) {
    const u32 own = shared_address(shared.factors) + swizzled(lane_index() / 16 * HEADS + lane_index() % 16, warp * 2);
#pragma unroll
    for (int i = 0; i < 2 * TASK_PIECES; ++i)
      matrix::load_transposed(words[i / 2][i % 2], (own ^ i % 2 * 16) + i / 2 * PIECE_HEADS * LINE_BYTES);
  }

  INLINE void save(const Params& params, const Task& task, int tile, int warp) const {
    const int first_piece = (task.row << row_piece_shift(params)) + task.first_head / PIECE_HEADS;
#pragma unroll
    for (int piece = 0; piece < TASK_PIECES; ++piece) {
      if (piece > 0 && task.first_head + piece * PIECE_HEADS >= params.heads) break;
      const u32 column = (first_piece + piece) * params.columns + tile * TILE + warp * 16;
      uint4* const place = params.scratch.factors + (column * 4 + lane_index());
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        const u32(&own)[4] = words[piece][eight];
        memory::store_streaming(place + eight * 32, {own[0], own[1], own[2], own[3]});
      }
    }
  }
};

// Turns the sums into a line for each head and panel, in the task's last stage, and copies those out.
INLINE void write_sums(const Params& params, const Task& task, const Sums& sums, u32 stage, int warp) {
  const int lane = registers::fresh_lane_index(), line = warp * 4 + lane / 8;
  const u32 turned = stage + swizzled(lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2);
  block::sync(SUM_BARRIER, WARPGROUP);  // every warp has read the keys
#pragma unroll
  for (int i = 0; i < 2 * PANELS; ++i) {
    const auto pair = [own = sums[i / 2] + i % 2 * 8](int at) { return codec::pack<OPERAND>(own[at], own[at + 1]); };
    matrix::store_transposed(turned + i / 2 * PANEL_BYTES + i % 2 * 2 * ATOM_BYTES, pair(0), pair(2), pair(4), pair(6));
  }
  block::sync(SUM_BARRIER, WARPGROUP);
#pragma unroll 1
  for (int head = line; head < min(HEADS, params.heads - task.first_head); head += 16) {
    u16* const vector = params.grad_q + static_cast<i64>(task.row * params.heads + task.first_head + head) * KEY_DIM;
    uint4 chunks[PANELS];
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      chunks[panel] = memory::load_shared(stage + panel * PANEL_BYTES + swizzled(head, lane % 8));
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      memory::store_streaming(vector + panel * LINE_CHANNELS + lane % 8 * 8, chunks[panel]);
  }
}

INLINE void sum_gradients(const Params& params, Shared& shared, int warp) {
  PipelineState pipeline = {STAGES};
  u32 parity = 0;
  for (Task task(params); task.exists(); task.advance(params)) {
    Sums sums = {};
    pipeline.advance();  // past the heads
#pragma unroll 1
    for (int tile = 0; tile < task.tiles; ++tile, pipeline.advance(), parity ^= 1) {
      mbarrier::wait(shared.factors_ready, parity);
      issue_sums(sums, shared, shared.stage(pipeline.stage));
      const WarpFactors factors(shared, warp);
      wgmma::wait<0>();
#pragma unroll
      for (auto& panel : sums) registers::fence(panel);
      mbarrier::arrive(shared.factors_taken);
      if (tile < task.tiles - 1) mbarrier::arrive(shared.empty[pipeline.stage]);
      factors.save(params, task, tile, warp);
    }
    write_sums(params, task, sums, shared.stage(pipeline.previous()), warp);
    mbarrier::arrive(shared.empty[pipeline.previous()]);
  }
}
