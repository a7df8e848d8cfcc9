// Brings keys and queries into shared memory with asynchronous copies, which suit any page size and stride.
#pragma once
#include "include/copy.cuh"
#include "sm90/logits/params.cuh"

// A warp reads only the keys that it copied itself, so a stage needs no barrier.
struct alignas(128) Stage {
  u8 keys[WARP_KEYS * ROW_BYTES];
  float scales[WARP_KEYS];  // or the bits of four ue8m0 scales
};

// What one lane of each quad needs in a pass. At this size the four records share no bank.
struct alignas(16) LaneRecord {
  float weights[16];
  int length;  // of the row that these heads belong to
};

// Completes every thread's copies, for the whole block and its tensor cores. Returns whether any thread voted.
INLINE bool sync_copies(bool vote = false) {
  copy::wait<0>();
  copy::fence_async_proxy();
  return __syncthreads_or(vote);
}

// The 128-byte swizzle, which both wgmma and ldmatrix read without bank conflicts.
INLINE int swizzled(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// Eight lanes copy a key, so a lane's chunks belong to keys lane / 8 + 4 i.
constexpr int LANE_CHUNKS = WARP_KEYS / 4;
INLINE u32 first_chunk(const Stage& stage) {
  return shared_address(stage.keys) + swizzled(lane_index() / 8, lane_index() % 8);
}
INLINE u32 later_chunk(u32 first, int i) { return (first ^ i % 2 * 64) + i * 4 * ROW_BYTES; }

// A pass's 64 (row, head) pairs are dealt to wgmma's columns so that lane c of each quad gets pairs 16 c to 16 c + 15.
// All threads of the block call it. The copies go through L1, where blocks on one SM find the same queries.
INLINE void copy_queries(const Params& params, int first_row, int rows, u8 (&queries)[PASSES][PASS_BYTES],
                         LaneRecord (&records)[4 * PASSES]) {
  const int passes = ceil_div<u32>(rows, PASS_ROWS), chunk = threadIdx.x % 8, member = threadIdx.x / 8 % 16;
#pragma unroll 1
  for (int pass = threadIdx.x / 128; pass < passes; pass += WARPGROUPS) {
    const u8* const source =
        params.q + (first_row + pass * PASS_ROWS) * params.q_row_stride + member * params.q_head_stride + chunk * 16;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const int row = 16 * lane / HEADS, first_head = 16 * lane % HEADS;
      copy::async_cached<16>(
          queries[pass] + swizzled(member / 2 * 8 + 2 * lane + member % 2, chunk),
          source + row * params.q_row_stride + first_head * params.q_head_stride,
          pass * PASS_ROWS + row < rows && first_head + member < params.heads && chunk * 16 < params.dim);
    }
  }
#pragma unroll 1
  for (u32 pair = threadIdx.x; pair < passes * PASS_COLUMNS; pair += THREADS) {
    const int row = pair / HEADS, head = pair % HEADS;
    copy::async_cached<4>(&records[pair / 16].weights[pair % 16],
                          params.weights + (first_row + row) * params.weights_stride + head,
                          row < rows && head < params.heads);
  }
  copy::commit();
}

INLINE void note_lengths(const BatchView& batch, int request, int first_row, int rows,
                         LaneRecord (&records)[4 * PASSES]) {
  const int record = threadIdx.x, row = record * 16 / HEADS;
  if (record < 4 * PASSES) {
    const RequestRows owned = rows_of_request(batch, request);
    records[record].length = row < rows ? length_of_row(batch, request, owned, first_row + row) : 0;
  }
}
