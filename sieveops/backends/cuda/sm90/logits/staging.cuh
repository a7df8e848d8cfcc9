// Brings keys and queries into shared memory with 16-byte asynchronous copies, which suit any page size and stride.
#pragma once
#include "async.cuh"
#include "sm90/logits/plan.cuh"

// What a warp is to do with the 32 keys of one stage.
struct alignas(16) Step {
  int row;       // the segment's first; negative after the last step
  int rows;
  int position;  // of the warp's first key; negative if its warpgroup has no tile this time
  u32 seen;      // a bit for each key that lies in the cache
};

// What one lane of each quad needs in a pass. At this size the four records share no bank.
struct alignas(16) LaneRecord {
  float weights[16];
  int length;  // of the row that these heads belong to
};

// A warp reads only the keys that it copied itself, so stages need no barriers.
struct Shared {
  u8 keys[STAGES][WARPS][32 * ROW_BYTES];
  float scales[STAGES][WARPS][32];
  Step steps[STAGES][WARPS];
  int requests[STAGES][WARPS];
  LaneRecord records[4 * PASSES];
  PlanScratch plan;
  alignas(1024) u8 q[PASSES][PASS_BYTES];  // a launch leaves off the passes that its rows cannot fill
};

// Zeros are written, and nothing is read, unless `wanted`.
INLINE void copy_16(void* destination, const void* source, bool wanted, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(destination)),
               "l"(source), "r"(wanted ? 16 : 0), "l"(policy)
               : "memory");
}

INLINE void copy_4(void* destination, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(wanted ? 4 : 0)
               : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// The 128-byte swizzle, which both wgmma and ldmatrix read without bank conflicts.
INLINE int swizzled(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// A step whose page number is on its way from the table. Each lane holds one key's place.
struct Lookup {
  int request, row, rows, position;
  Location location;  // its page is not yet checked against the cache
};

INLINE Lookup look_up_next(const Params& params, Cursor& cursor, const Shared& shared, int warp) {
  const BatchView& batch = params.batch;
  if (!cursor.settle(params, shared.plan)) return {0, -1, 0, 0, {-1, 0}};
  const Segment& segment = cursor.segment;
  const int tile = cursor.tile + warp / 4;
  cursor.tile += WARPGROUPS;
  Lookup lookup = {segment.request, segment.row, segment.rows, 0, {-1, 0}};
  if (tile >= cursor.end_tile) {
    lookup.position = -1;
    return lookup;
  }
  lookup.position = tile * TILE_KEYS + warp % 4 * 32;
  const int position = lookup.position + (REGULAR ? 0 : lane_index());
  if (!REGULAR && !batch.table) {
    lookup.location = locate(batch, {segment.request, segment.length, segment.start, nullptr}, position);
  } else if (position < segment.length) {
    const Location logical = split_by_page(batch, position);
    lookup.location = {batch.table[segment.request * batch.table_stride + logical.page], logical.offset};
  }
  return lookup;
}

INLINE void copy_keys(const Params& params, const Lookup& lookup, Shared& shared, int stage, int warp, u64 policy) {
  const int lane = lane_index();
  const Location at = lookup.location;
  const bool is_seen = static_cast<u32>(at.page) < static_cast<u32>(params.batch.num_pages);
  const u32 seen = REGULAR ? -is_seen : __ballot_sync(FULL_WARP, is_seen);
  if (lane == 0) {
    shared.steps[stage][warp] = {lookup.row, lookup.rows, lookup.position, seen};
    shared.requests[stage][warp] = lookup.request;
  }
  if (REGULAR && is_seen) {
    // The warp's keys are one run within a page. Any past the length are copied too, and never stored.
    const u8* const source = params.keys + static_cast<u32>(at.page) * params.key_page_stride + (at.offset * ROW_BYTES + lane * 16);
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      copy_16(shared.keys[stage][warp] + i / 8 * 8 * ROW_BYTES + swizzled(i % 8 + lane / 8, lane % 8), source + i * ROW_BYTES, true, policy);
    }
    copy_4(&shared.scales[stage][warp][lane], params.scales + static_cast<u32>(at.page) * params.scale_page_stride + (at.offset + lane) * 4, true);
  } else if (!REGULAR && seen) {
    const i64 page = is_seen ? at.page : 0;
    const i64 key_offset = page * params.key_page_stride + at.offset * params.key_stride;
    const int chunk = lane % 8;
    const u8* const source = params.keys + chunk * 16;
    const u32 wanted = chunk * 16 < params.dim ? seen >> lane / 8 : 0;
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const int key = i + lane / 8;
      copy_16(shared.keys[stage][warp] + swizzled(key, chunk), source + __shfl_sync(FULL_WARP, key_offset, key),
              wanted >> i & 1, policy);
    }
    copy_4(&shared.scales[stage][warp][lane], params.scales + page * params.scale_page_stride + at.offset * params.scale_stride,
           is_seen);
  }
  commit_copies();
}

// A pass's 64 (row, head) pairs are dealt to wgmma's columns so that lane c of each quad gets pairs 16 c to 16 c + 15.
INLINE void copy_queries(const Params& params, int request, int first_row, int rows, Shared& shared) {
  const int pairs = ceil_div(rows, PASS_ROWS) * PASS_COLUMNS, chunk = threadIdx.x % 8;
  const u64 policy = evict_normal_policy();
#pragma unroll 1
  for (u32 pair = threadIdx.x / 8; pair < pairs; pair += THREADS / 8) {
    const int row = pair / HEADS, head = pair % HEADS;
    const int column = (pair & ~63) + (pair & 14) * 4 + (pair & 48) / 8 + (pair & 1);
    const bool wanted = row < rows && head < params.heads && chunk * 16 < params.dim;
    const i64 offset = (first_row + row) * params.q_row_stride + head * params.q_head_stride + chunk * 16;
    copy_16(shared.q[0] + swizzled(column, chunk), params.q + (wanted ? offset : 0), wanted, policy);
  }
#pragma unroll 1
  for (u32 pair = threadIdx.x; pair < pairs; pair += THREADS) {
    const int row = pair / HEADS, head = pair % HEADS;
    const bool wanted = row < rows && head < params.heads;
    const i64 offset = (first_row + row) * params.weights_stride + head;
    copy_4(&shared.records[pair / 16].weights[pair % 16], params.weights + (wanted ? offset : 0), wanted);
  }
  if (threadIdx.x < 4 * PASSES) {
    const int row = threadIdx.x * 16 / HEADS;
    const RequestRows owned = rows_of_request(params.batch, request);
    shared.records[threadIdx.x].length = row < rows ? length_of_row(params.batch, request, owned, first_row + row) : 0;
  }
}
