// The query-gradient kernel's tasks and shared memory.
//
// A panel is 64 swizzled lines. A stage has one for each 64 channels, and holds a tile of keys or a task's heads.
#pragma once
#include "include/mbarrier.cuh"
#include "sm90/backward/operands.cuh"

using mbarrier::PipelineState;

constexpr int HEADS = 32;  // of a task
constexpr int STAGES = 3;
constexpr int PANELS = KEY_DIM / LINE_CHANNELS, PANEL_BYTES = TILE * LINE_BYTES;

// A pick's weight among the keys is p = exp2(scale_log2 * dot - lse_log2). Its softmax weight is p * share, and its
// dot's gradient p * (slope * (grad_output . value) + offset).
struct alignas(16) HeadTerms {
  float lse_log2, share, slope, offset;
};

struct Shared {
  u8 stages[STAGES][PANELS * PANEL_BYTES];
  u8 factors[PANEL_BYTES];  // a line of a tile's keys for each head's dots' gradients, and then for each one's weights
  float2 repeats[STAGES][TILE / 2];
  HeadTerms terms[HEADS];
  mbarrier::Barrier full[STAGES], empty[STAGES];
  mbarrier::Barrier factors_ready, factors_taken, terms_ready, terms_taken;

  INLINE u32 stage(int index) const { return shared_address(stages[index]); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A panel as an operand. Its groups of 8 lines lie equally far apart whether the lines are its rows or its steps.
INLINE u64 describe_panel(u32 panel) { return wgmma::descriptor(panel, 16, ATOM_BYTES, wgmma::Swizzle::bytes128); }

// The blocks take the tasks in turn, so a row's heads read its keys at about the same time.
struct Task {
  u32 id = blockIdx.x;
  int row, first_head, tiles;
  int next_tiles;  // read a task ahead

  INLINE explicit Task(const Params& params) : next_tiles(tiles_of(params, id)) { find(params); }
  INLINE bool exists() const { return tiles; }
  INLINE void advance(const Params& params) { id += gridDim.x, find(params); }

 private:
  INLINE static u32 tasks_a_row(const Params& params) { return ceil_div<u32>(params.heads, HEADS); }

  INLINE static int tiles_of(const Params& params, u32 id) {
    const int row = id / tasks_a_row(params);
    return row < params.rows ? params.scratch.row_tiles[row] : 0;
  }

  INLINE void find(const Params& params) {
    row = id / tasks_a_row(params), first_head = id % tasks_a_row(params) * HEADS;
    tiles = __shfl_sync(FULL_WARP, next_tiles, 0), next_tiles = tiles_of(params, id + gridDim.x);
  }
};
