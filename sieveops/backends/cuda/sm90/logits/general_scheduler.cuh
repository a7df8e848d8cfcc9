// Divides general.cu's work among blocks, from the lengths themselves.
//
// A request's rows are cut into groups of GROUP_ROWS. A segment is a run of a group's rows that see the same keys: all
// of them, unless `starts` differ. Every block adds up the cost of all the segments' tiles for itself and
// takes an equal share, so blocks exchange nothing.
#pragma once
#include "sm90/logits/params.cuh"

constexpr int TILE_KEYS = 4 * WARP_KEYS;
constexpr int GROUP_ROWS = PASSES * PASS_ROWS;

// Costs are in quarters of a pass. Reading a tile takes as long as four passes over it.
constexpr int EMPTY_COST = 1;
constexpr int SWITCH_COST = 8;
INLINE int tile_cost(int rows) { return 4 * max(ceil_div(rows, PASS_ROWS), 4) + 2; }

using Cost = i64;

struct Segment {
  int group, request;
  int row, rows;
  int group_end;  // the row after the group's last
  int length;     // the keys to score for the longest row, or 0 if none needs scoring
  int start;

  INLINE int tiles() const { return ceil_div<u32>(length, TILE_KEYS); }
  INLINE int cost() const { return length ? SWITCH_COST + tiles() * tile_cost(rows) : EMPTY_COST; }

  // How many tiles begin before this much of the segment's cost is spent.
  INLINE int tiles_within(Cost spent) const {
    if (spent >= cost()) return tiles();
    return ceil_div<u32>(static_cast<int>(max(spent - SWITCH_COST, Cost{0})), tile_cost(rows));
  }
};

// In a ragged batch this leaves each request room for its groups with no prefix sum. A number left over is empty.
INLINE int first_group(const Params& params, int request) {
  if (!params.batch.bounds) return (request - params.first_request) * params.groups_each;
  return request + static_cast<u32>(clip_row(params, params.batch.bounds[request]) - params.first_row) / GROUP_ROWS;
}

INLINE int request_of_group(const Params& params, int group) {
  if (!params.batch.bounds)
    return params.first_request + (params.groups_each == 1 ? group : group / params.groups_each);
  int low = 0;
#pragma unroll 1
  for (int span = params.batch.num_requests; span > 1; span -= span / 2) {
    if (first_group(params, low + span / 2) <= group) low += span / 2;
  }
  return low;
}

// How many keys are scored for a segment whose longest row has this length. Each kernel defines it.
INLINE int scored_keys(const Params& params, int length);

// Completes a segment whose group, request and first row are set.
INLINE void measure(const Params& params, RequestRows owned, Segment& segment) {
  const BatchView& batch = params.batch;
  segment.rows = max(segment.group_end - segment.row, 0);
  segment.length = segment.start = 0;
  if (segment.rows == 0) return;
  if (batch.starts) {
    segment.start = batch.starts[segment.row];
#pragma unroll 1
    for (int i = segment.rows - 1; i > 0; --i) {
      if (batch.starts[segment.row + i] != segment.start) segment.rows = i;
    }
  }
  if (batch.compress_ratio) {
    segment.length = length_of_row(batch, segment.request, owned, segment.row + segment.rows - 1);
  } else {
#pragma unroll 1
    for (int i = 0; i < segment.rows; i += 4) {
#pragma unroll
      for (int j = i; j < i + 4; ++j) {
        if (j < segment.rows) segment.length = max(segment.length, batch.lengths[segment.row + j]);
      }
    }
    segment.length = min(segment.length, batch.limit);
  }
  if (segment.length <= params.skipped_length) segment.length = 0;
  segment.length = scored_keys(params, segment.length);
}

// The segment that begins at `row`, or at the start of the group if that is later.
INLINE Segment segment_at(const Params& params, int group, int request, int row) {
  const RequestRows owned = rows_of_request(params.batch, request);
  const int earlier_groups = group - first_group(params, request);
  const int end = clip_row(params, owned.end);
  const i64 first = clip_row(params, owned.first) + static_cast<i64>(earlier_groups) * GROUP_ROWS;
  Segment segment = {group, request, end, 0, end};
  if (earlier_groups >= 0 && first < end) {
    segment.row = max(static_cast<int>(first), row);
    segment.group_end = static_cast<int>(first) + min(end - static_cast<int>(first), GROUP_ROWS);
  }
  measure(params, owned, segment);
  return segment;
}

// Moves on to the next segment, unless that lies in `end_group` or beyond.
INLINE bool advance(const Params& params, Segment& segment, int end_group) {
  int group = segment.group, request = segment.request, row = segment.row + segment.rows;
  if (row >= segment.group_end) {
    if (++group >= end_group) return false;
    if (request + 1 < params.batch.num_requests && first_group(params, request + 1) <= group) ++request;
    row = 0;
  }
  segment = segment_at(params, group, request, row);
  return true;
}

struct SchedulerScratch {
  Cost warp_costs[WARPS];
  Segment segment;  // the share begins in this one or a later one
  Cost budget;
  Cost share;
};

// What is left of a block's share.
struct Scheduler {
  Segment segment;
  Cost budget;  // from the start of the segment to the end of the share
  int tile, end_tile;

  // Skips to a segment with tiles left, and says whether the share has one.
  INLINE bool find_tile(const Params& params, const SchedulerScratch& scratch) {
    while (tile >= end_tile) {
      if (end_tile >= 0) {
        budget -= segment.cost();
        if (budget <= 0 || !advance(params, segment, params.num_groups)) {
          budget = 0;
          return false;
        }
      }
      tile = segment.tiles_within(budget - scratch.share);
      end_tile = segment.tiles_within(budget);
    }
    return true;
  }
};

// All threads of the block call it, and all get the same scheduler. Its budget is 0 if the block has no share.
INLINE Scheduler make_scheduler(const Params& params, SchedulerScratch& scratch) {
  const int groups_each = ceil_div<u32>(params.num_groups, THREADS);
  const int group = threadIdx.x * groups_each, end_group = min(group + groups_each, params.num_groups);
  Segment first = {};
  Cost own_cost = 0;
  if (group < end_group) {
    Segment segment = {group - 1, request_of_group(params, group)};
    while (advance(params, segment, end_group)) {
      if (own_cost == 0) first = segment;
      own_cost += segment.cost();
    }
  }

  Cost total;
  const Cost through = block::inclusive_sum(scratch.warp_costs, own_cost, total);

  // Rounded up by more than the float's error, so that the shares cover the total.
  const Cost share = static_cast<Cost>(__fdividef(static_cast<float>(total), gridDim.x) * 1.00001f) + 1;
  const Cost begin = share * blockIdx.x, offset = begin - (through - own_cost);
  if (begin >= total) return {};
  if (offset >= 0 && offset < own_cost) scratch.segment = first, scratch.budget = offset + share, scratch.share = share;
  __syncthreads();
  return {scratch.segment, scratch.budget, 0, -1};
}
