// The steps by which a warp gets each tile of its block's share: look its keys up, and copy them.
#pragma once
#include "sm90/logits/general_scheduler.cuh"
#include "sm90/logits/scattered_keys.cuh"

// A tile whose page number is on its way from the table. Each lane holds one key's place.
struct Lookup {
  int request;
  int row;  // negative after the last tile
  int rows;
  int position;       // negative if the warpgroup has no tile this time
  Location location;  // its page is not yet checked against the cache
};

// Which of a segment's keys are scored: the position of each, and where those that may be read end.
struct AllKeys {
  INLINE int position(const Segment&, int key) const { return key; }
  INLINE int end(const Segment& segment) const { return segment.length; }
};

template <class Keys>
INLINE Lookup look_up_next(const Params& params, Scheduler& scheduler, const SchedulerScratch& scratch, int warp,
                           Keys keys) {
  const BatchView& batch = params.batch;
  if (!scheduler.find_tile(params, scratch)) return {0, -1, 0, -1, {-1, 0}};
  const Segment& segment = scheduler.segment;
  const int tile = scheduler.tile + warp / 4;
  scheduler.tile += WARPGROUPS;
  Lookup lookup = {segment.request, segment.row, segment.rows, -1, {-1, 0}};
  if (tile >= scheduler.end_tile) return lookup;
  lookup.position = tile * TILE_KEYS + warp % 4 * WARP_KEYS;
  const int position = keys.position(segment, lookup.position + lane_index()), end = keys.end(segment);
  if (!batch.table) {
    lookup.location = locate(batch, {segment.request, end, segment.start, nullptr}, position);
  } else if (position < end) {
    const Location logical = split_by_page(batch, position);
    lookup.location = {batch.table[segment.request * batch.table_stride + logical.page], logical.offset};
  }
  return lookup;
}

// `Shared` has each warp's stage, and the tile and the request of the keys in it.
template <class Shared>
INLINE void copy_keys(const Params& params, const Lookup& lookup, Shared& shared, int warp) {
  const u32 seen = copy_scattered_keys(params, lookup.location, shared.stages[warp]);
  if (lane_index() == 0) {
    shared.tiles[warp] = {lookup.row, lookup.rows, lookup.position, seen};
    shared.requests[warp] = lookup.request;
  }
}
