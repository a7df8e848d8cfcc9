// Which rows a block takes, and where their keys lie.
//
// A task is one row's group of 64 heads. A cluster splits one task. An unsplit block goes on to every gridDim.x-th.
#pragma once
#include "sm90/attention/problem.cuh"

constexpr int HEADS = 64;
constexpr int TILE = 64;
constexpr int STAGES = 3;

INLINE u32 first_task(const Params& params) { return params.first_task + blockIdx.x / params.splits; }

INLINE bool is_task(const Params& params, u32 task) { return task < params.end_task; }

INLINE Work work_of_task(const Params& params, u32 task) {
  const int row = task / params.head_groups;
  return {row, static_cast<int>(task - row * params.head_groups) * HEADS, static_cast<int>(cluster_rank())};
}

// What a block takes from one cache.
struct Share {
  RowView view;
  u32 columns;
  int tiles;
};

using Shares = Share[2];

// One past the last column that names a position in range, so that trailing padding costs nothing.
INLINE u32 used_columns(const KeySource& source, const RowView& view, int row, u32 last_position) {
  constexpr int BATCH = 8;
  u32 end = columns_of(source, view, row);
  if (!source.indices || (end == source.width && last_position < view.length)) return end;
  const int* indices = source.indices + row * source.index_stride;
  for (; end > 0; end -= min(end, 32 * BATCH)) {
    const int last = end - 1 - lane_index();
    u32 positions[BATCH], used = 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) positions[i] = last >= i * 32 ? indices[last - i * 32] : -1;
#pragma unroll
    for (int i = BATCH - 1; i >= 0; --i)
      if (positions[i] < view.length) used = last - i * 32 + 1;
    if ((used = __reduce_max_sync(FULL_WARP, used))) return used;
  }
  return 0;
}

// A whole warp calls this for each of the two caches.
INLINE void find_share(const Params& params, u32 task, int which, Shares& shares) {
  Share share = {};
  if (which < params.num_sources) {
    const KeySource& source = params.sources[which];
    const Work work = work_of_task(params, task);
    // Read beside the length, as most rows are full.
    const int last_position = position_in_column(source, work.row, source.width - 1, source.width);
    share.view = view_row(source.batch, work.row);
    share.columns = used_columns(source, share.view, work.row, last_position);
    share.tiles = tiles_of<TILE>(params, work, which, share.columns);
  }
  if (lane_index() == 0) shares[which] = share;
}

// Brings a key of the block's first tile into L2, while the queries load.
INLINE void prefetch_first_tile(const Params& params, const Work& work, int key) {
  const KeySource& source = params.sources[0];
  const int position = position_in_column(source, work.row, work.split * TILE + key, source.width);
  const u8* const record = record_at(source, locate(source.batch, view_row(source.batch, work.row), position));
  if (!record) return;
#pragma unroll
  for (int byte = 0; byte < RECORD_BYTES + 128 - 16; byte += 128) prefetch_to_l2(record + min(byte, RECORD_BYTES - 16));
}

// Empty tiles make up a minimum: one starts the sums, and the next task's shares must be found before the loads,
// which run a ring ahead, reach it.
INLINE int tiles_of_task(const Params& params, u32 task, const Shares& shares) {
  const int fewest = is_task(params, task + gridDim.x) ? STAGES - 1 : 1;
  return max(__shfl_sync(FULL_WARP, shares[0].tiles + shares[1].tiles, 0), fewest);
}

struct KeyAddress {
  const u8* record;  // null if the row does not see the key
  int scales_offset;
};

enum Load : u32 { NOTHING, KEYS, QUERIES };

// Walks what passes through the ring: each task's queries and then its tiles, and at the end one stage of no queries.
// A lane follows one key of each tile, and reads its position a step early to hide the latency.
class Loader {
 public:
  Load load = QUERIES;
  u32 task;
  Work work;

  INLINE Loader(const Params& params) : task(first_task(params)), work(work_of_task(params, task)) {}

  INLINE KeyAddress find_key(const Params& params, const Shares (&shares)[2]) const {
    const KeySource& source = params.sources[which];
    const Location at = locate(source.batch, shares[turn][which].view, position);
    return {record_at(source, at), CACHE == Format::fp8_v4 ? v4_scales_offset(source, at) : 0};
  }

  INLINE void advance(const Params& params, const Shares (&shares)[2], int key) {
    if (load == KEYS && --tiles_left == 0) {
      load = QUERIES, task += gridDim.x, turn ^= 1;
      work = work_of_task(params, task);
      return;
    }
    if (load == KEYS) {
      tile += params.splits;
    } else if (is_task(params, task)) {
      load = KEYS, tiles_left = tiles_of_task(params, task, shares[turn]);
      enter(params, shares, 0);
    } else {
      load = NOTHING;
      return;
    }
    if (which == 0 && tile * TILE >= columns) enter(params, shares, 1);
    position = position_in_column(params.sources[which], work.row, tile * TILE + key, columns);
  }

 private:
  int turn = 0, tiles_left = 0, which = 0, position = -1;
  u32 tile = 0, columns = 0;

  INLINE void enter(const Params& params, const Shares (&shares)[2], int source) {
    which = source, tile = first_tile_of(params, work, source);
    columns = __shfl_sync(FULL_WARP, shares[turn][source].columns, 0);
  }
};
