// The producer warpgroup: it fills the stages with each task's heads, and then with its tiles of keys.
#pragma once
#include "include/copy.cuh"
#include "include/registers.cuh"
#include "sm90/backward/queries/shared.cuh"

constexpr int PASS_LINES = WARPGROUP / 8, PASSES = TILE / PASS_LINES;  // eight threads copy a line

// Copies this thread's chunks of a vector's leading `channels`, and writes zeros for the others.
INLINE void copy_vector(u32 stage, int pass, int thread, const u16* vector, int channels) {
  const u32 place = stage + swizzled(thread / 8, thread % 8) + pass * PASS_LINES * LINE_BYTES;
  registers::pin_global(vector += thread % 8 * 8);  // or each copy's address is worked out from the start
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel)
    copy::async(place + panel * PANEL_BYTES, vector + panel * LINE_CHANNELS,
                channels > (panel * LINE_CHANNELS < VALUE_DIM ? 0 : VALUE_DIM));
}

// Each score warp's 16 lines are 8 heads' queries, and then their output gradients.
INLINE void copy_heads(const Params& params, const Task& task, u32 stage, int thread) {
  const bool is_query = thread / 8 < 8;
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    const int head = task.first_head + pass * 8 + thread / 8 % 8;
    const u16* vector = is_query ? params.q.at(task.row, head) : params.grad_output.at(task.row, head);
    copy_vector(stage, pass, thread, vector, head >= params.heads ? 0 : is_query ? KEY_DIM : VALUE_DIM);
  }
}

struct TileKeys {
  int of_pass[PASSES];

  INLINE TileKeys(const Params& params, int first_column, int thread) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      of_pass[pass] = params.scratch.row_keys[first_column + pass * PASS_LINES + thread / 8];
  }
};

INLINE void produce(const Params& params, Shared& shared, int thread) {
  PipelineState pipeline = {STAGES, 0, 1};
  const auto fill = [&](auto copy_into) {
    mbarrier::wait(shared.empty[pipeline.stage], pipeline.parity);
    copy_into(shared.stage(pipeline.stage));
    mbarrier::arrive_after_copies(shared.full[pipeline.stage]);
    pipeline.advance();
  };
  for (Task task(params); task.exists(); task.advance(params)) {
    int column = task.row * params.columns;
    TileKeys next(params, column, thread);
    fill([&](u32 stage) { copy_heads(params, task, stage, thread); });
#pragma unroll 1
    for (int left = task.tiles; left > 0; --left, column += TILE) {
      const TileKeys keys = next;
      if (left > 1) next = TileKeys(params, column + TILE, thread);
      fill([&](u32 stage) {
        if (thread < TILE / 4)
          copy::async(shared_address(shared.repeats[pipeline.stage] + thread * 2),
                      params.scratch.repeats + column + thread * 4);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const int key = keys.of_pass[pass];
          copy_vector(stage, pass, thread, params.kv + max(key, 0) * params.key_stride, key < 0 ? 0 : KEY_DIM);
        }
      });
    }
  }
  copy::commit_and_wait();
}
