// The many-heads kernel's shared memory.
//
// A stage holds 64 keys or queries in 16 bits, as the swizzled atoms of 8 rows by 64 dimensions that wgmma reads. The
// eight atoms of a group of 8 rows are adjacent, and each value warp fills one group.
#pragma once
#include "include/wgmma.cuh"
#include "sm90/attention/many_heads/scheduler.cuh"

constexpr int THREADS = 384;
constexpr int SCORE_WARPS = 4;
constexpr int VALUE_WARPS = 8;
constexpr int LINE_BYTES = 128;
constexpr int ATOM_BYTES = 8 * LINE_BYTES;
constexpr int GROUP_ATOMS = VALUE_DIM / 64;
constexpr int GROUP_BYTES = GROUP_ATOMS * ATOM_BYTES;
constexpr int PANEL_BYTES = 8 * ATOM_BYTES;              // 64 rows of 64 dimensions
constexpr int PANEL_OFFSET = VALUE_WARPS * GROUP_BYTES;  // a stage's panel holds the rope, then the softmax weights
constexpr int STAGE_BYTES = PANEL_OFFSET + PANEL_BYTES;

enum NamedBarrier { SCORE_BARRIER = 1, VALUE_BARRIER };

struct Shared {
  u8 stages[STAGES][STAGE_BYTES];
  u8 query_rope[PANEL_BYTES];
  uint4 query_end[2][HEADS];  // the last 16 dimensions before the rope, for which the registers have no room
  // What the sums are multiplied by: before a tile's values are added, or beside queries before they are written.
  float2 factors[STAGES][HEADS / 2];
  SourceRanges ranges[2];  // of the present task and the next, in turn
  alignas(8) u8 seen[STAGES][TILE / 8];
  mbarrier::Barrier full[STAGES];           // the stage's rows are in place
  mbarrier::Barrier weights_ready[STAGES];  // the score warps are done with them, and have left weights and factors
  mbarrier::Barrier summaries_delivered, pieces_delivered;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE u64 panel_descriptor(u32 panel) { return wgmma::descriptor(panel, 16, ATOM_BYTES, wgmma::Swizzle::bytes128); }

// The place of a row's 16-byte chunk in a panel, and in the first atom of its group.
INLINE u32 in_panel(int row, int chunk) { return row * LINE_BYTES + ((chunk ^ row) & 7) * 16; }
INLINE u32 in_groups(int row, int chunk) { return row / 8 * GROUP_BYTES + in_panel(row % 8, chunk); }
