// A block's shared memory.
#pragma once
#include "sm90/attention/exchange.cuh"
#if TEAMS > 1
#include "sm90/attention/slices/narrow.cuh"
#else
#include "sm90/attention/slices/wide.cuh"
#endif

struct Shared {
  Workspace of_team[TEAMS];
  Team::Memory scoring;
  Part inbox[INBOX_PARTS];  // in a cluster; parts may come while the block still works
  float sinks[HEADS];
  uint4 used_by_warp[WARPS / 4];  // columns, for padding.cuh
  Task task;                      // for the row's end, as no register is left to hold it
  mbarrier::Barrier parts_delivered;

  INLINE u32 queries() { return Team::queries(scoring, of_team[0]); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE int heads_of(const Params& params, const Task& task) { return min(HEADS, params.heads - task.first_head); }
