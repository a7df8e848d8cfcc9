// Which rows a block takes, and where their keys lie.
//
// A task is one row's group of 64 heads. A cluster splits one task. An unsplit block goes on to every gridDim.x-th.
#pragma once
#include "sm90/attention/problem.cuh"

constexpr int HEADS = 64;
constexpr int TILE = 64;
constexpr int STAGES = 3;
static_assert(HEADS == GROUP_HEADS && TILE == MASKED_KEYS && STAGES - 1 == FEWEST_MASKED_TILES);

INLINE u32 first_task(const Params& params) {
  return BALANCED ? range_begin(params).row : params.first_task + blockIdx.x / params.splits;
}

INLINE Task task_at(const Params& params, u32 task_id) {
  if constexpr (BALANCED) return {static_cast<int>(task_id), static_cast<int>(blockIdx.x) * HEADS, 0};
  const int index = task_id / params.head_groups;
  return {row_at(params, index), static_cast<int>(task_id - index * params.head_groups) * HEADS,
          static_cast<int>(cluster::rank())};
}

// What a block takes from one cache.
struct SourceRange {
  RowView view;
  u32 columns;
  int tiles;
};

using SourceRanges = SourceRange[2];

// One past the last column that names a position in range, so that trailing padding costs nothing.
INLINE u32 used_columns(const KeySource& source, const RowView& view, int row, u32 last_position) {
  constexpr int BATCH = 8;
  u32 end = columns_of(source, view, row);
  if (!source.indices || (end == source.width && last_position < view.length)) return end;
  const int* indices = source.indices + row * source.index_stride;
  for (; end > 0; end -= min(end, 32 * BATCH)) {
    const u32 used = __reduce_max_sync(FULL_WARP, last_used_column<32, BATCH>(indices, end, lane_index(), view.length));
    if (used) return used;
  }
  return 0;
}

// A whole warp calls this for each of the two caches.
INLINE void find_range(const Params& params, u32 task_id, int which, SourceRanges& ranges) {
  SourceRange range = {};
  if (which < params.num_sources) {
    const KeySource& source = params.sources[which];
    const Task task = task_at(params, task_id);
    // Read beside the length, as most rows are full.
    const int last_position = position_in_column(source, task.row, source.width - 1, source.width);
    range.view = view_row(source.batch, task.row);
    range.columns = columns_in_range(params, task, which, used_columns(source, range.view, task.row, last_position));
    range.tiles = tiles_of<TILE>(params, task, which, range.columns);
  }
  if (lane_index() == 0) ranges[which] = range;
}

// Brings a key of the block's first tile into L2, while the queries load.
INLINE void prefetch_first_tile(const Params& params, const Task& task, int key) {
  const KeySource& source = params.sources[0];
  const int position =
      position_in_column(source, task.row, first_tile_of<TILE>(params, task, 0) * TILE + key, source.width);
  const u8* const record = record_at(source, locate(source.batch, view_row(source.batch, task.row), position));
  if (record) prefetch_record(record, is_fp4(params, 0));
}

// Empty tiles make up a minimum: one starts the sums, and the next task's ranges must be found before the loads,
// which run three stages ahead, reach it.
INLINE int tiles_of_task(const Params& params, u32 task_id, const SourceRanges& ranges) {
  const int fewest = is_task(params, task_id + task_step()) ? STAGES - 1 : 1;
  return max(__shfl_sync(FULL_WARP, ranges[0].tiles + ranges[1].tiles, 0), fewest);
}

struct KeyAddress {
  const u8* record;  // null if the row does not see the key
  int scales_offset;
  bool is_fp4;  // for the whole tile
};

enum Load : u32 { NOTHING, KEYS, QUERIES };

// Walks what passes through the pipeline: each task's queries and then its tiles, and at the end one stage of no
// queries. A lane follows one key of each tile, and reads its position a step early to hide the latency.
class Producer {
 public:
  Load load = QUERIES;
  u32 task_id;
  Task task;

  INLINE Producer(const Params& params) : task_id(first_task(params)), task(task_at(params, task_id)) {}

  INLINE KeyAddress find_key(const Params& params, const SourceRanges (&ranges)[2]) const {
    const KeySource& source = params.sources[which];
    const Location at = locate(source.batch, ranges[side][which].view, position);
    return {record_at(source, at), SCALES_APART ? distance_to_scales(source, at) : 0, is_fp4(params, which)};
  }

  INLINE void advance(const Params& params, const SourceRanges (&ranges)[2], int key) {
    if (load == KEYS && --tiles_left == 0) {
      load = QUERIES, task_id += task_step(), side ^= 1;
      task = task_at(params, task_id);
      return;
    }
    if (load == KEYS) {
      tile += params.splits;
    } else if (is_task(params, task_id)) {
      load = KEYS, tiles_left = tiles_of_task(params, task_id, ranges[side]);
      enter(params, ranges, 0);
    } else {
      load = NOTHING;
      return;
    }
    if (which == 0 && tile * TILE >= columns) enter(params, ranges, 1);
    position = position_in_column(params.sources[which], task.row, tile * TILE + key, columns);
  }

 private:
  int side = 0, tiles_left = 0, which = 0, position = -1;
  u32 tile = 0, columns = 0;

  INLINE void enter(const Params& params, const SourceRanges (&ranges)[2], int source) {
    which = source, tile = first_tile_of<TILE>(params, task, source);
    columns = __shfl_sync(FULL_WARP, ranges[side][source].columns, 0);
  }
};
