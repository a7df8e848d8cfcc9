// Brings keys and queries into shared memory with asynchronous copies, which suit any page size and stride.
#pragma once
#include "include/copy.cuh"
#include "include/registers.cuh"
#include "sm90/logits/params.cuh"

// A warp reads only the keys that it copied itself, so a stage needs no barrier. FP4 keys lie end to end, unswizzled.
template <int BYTES_A_KEY>
struct alignas(128) StageOf {
  u8 keys[WARP_KEYS * BYTES_A_KEY];
  float scales[WARP_KEYS];  // or the bits of four ue8m0 scales
};
using Stage = StageOf<ROW_BYTES>;  // has room for any key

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

// A lane copies 16 bytes of a key, and the warp KEYS_AT_ONCE keys.
enum : int { KEY_LANES = KEY_BYTES / 16, KEYS_AT_ONCE = 32 / KEY_LANES };
constexpr int LANE_CHUNKS = WARP_KEYS / KEYS_AT_ONCE;
template <int BYTES>
INLINE u32 first_chunk(const StageOf<BYTES>& stage) {
  return shared_address(stage.keys) + (FP4_KEYS ? lane_index() * 16 : swizzled(lane_index() / 8, lane_index() % 8));
}
INLINE u32 later_chunk(u32 first, int i) { return (FP4_KEYS ? first : first ^ i % 2 * 64) + i * 4 * ROW_BYTES; }

// The column of wgmma that is the `member`th of those that a quad's lane gets.
INLINE int column_of(int lane, int member) { return member / 2 * 8 + 2 * lane + member % 2; }

// A pass's queries in the order of fp4_keys.cuh: word 8 c + i of a head becomes word c of its chunk i. A warpgroup
// calls it, and each warp copies the LANE_HEADS heads of one of a quad's lanes.
template <int LANE_HEADS>
INLINE void copy_permuted_heads(const Params& params, int first_row, int rows, u8 (&queries)[PASS_BYTES]) {
  const u32 thread = registers::fresh_thread_index(), word = thread % 32, lane = thread / 32 % 4;
  const int row = LANE_HEADS * lane / HEADS, first_head = LANE_HEADS * lane % HEADS;
  const u8* source = params.q + (first_row + row) * params.q_row_stride + first_head * params.q_head_stride + word * 4;
#pragma unroll
  for (int member = 0; member < LANE_HEADS; ++member, source += params.q_head_stride) {
    const int place = swizzled(column_of(lane, member % 2), word % 8) + word / 8 * 4 + member / 2 * 8 * ROW_BYTES;
    copy::async_cached<4>(queries + place, source, row < rows && first_head + member < params.heads);
  }
}

// Ends the copies of a group's queries.
INLINE void copy_weights(const Params& params, int first_row, int rows, LaneRecord (&records)[4 * PASSES]) {
  const int passes = ceil_div<u32>(rows, PASS_ROWS);
#pragma unroll 1
  for (u32 pair = threadIdx.x; pair < passes * PASS_COLUMNS; pair += THREADS) {
    const int row = pair / HEADS, head = pair % HEADS;
    copy::async_cached<4>(&records[pair / 16].weights[pair % 16],
                          params.weights + (first_row + row) * params.weights_stride + head,
                          row < rows && head < params.heads);
  }
  copy::commit();
}

// A pass's 64 (row, head) pairs are dealt to wgmma's columns so that lane c of each quad gets pairs 16 c to 16 c + 15.
// All threads of the block call it. The copies go through L1, where blocks on one SM find the same queries.
INLINE void copy_queries(const Params& params, int first_row, int rows, u8 (&queries)[PASSES][PASS_BYTES],
                         LaneRecord (&records)[4 * PASSES]) {
  const int passes = ceil_div<u32>(rows, PASS_ROWS), chunk = threadIdx.x % 8, member = threadIdx.x / 8 % 16;
#pragma unroll 1
  for (int pass = threadIdx.x / 128; pass < passes; pass += WARPGROUPS) {
    if constexpr (FP4_KEYS) {
      copy_permuted_heads<16>(params, first_row + pass * PASS_ROWS, rows - pass * PASS_ROWS, queries[pass]);
      continue;
    }
    const u8* const source =
        params.q + (first_row + pass * PASS_ROWS) * params.q_row_stride + member * params.q_head_stride + chunk * 16;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const int row = 16 * lane / HEADS, first_head = 16 * lane % HEADS;
      copy::async_cached<16>(
          queries[pass] + swizzled(column_of(lane, member), chunk),
          source + row * params.q_row_stride + first_head * params.q_head_stride,
          pass * PASS_ROWS + row < rows && first_head + member < params.heads && chunk * 16 < params.dim);
    }
  }
  copy_weights(params, first_row, rows, records);
}

INLINE void note_lengths(const BatchView& batch, int request, int first_row, int rows,
                         LaneRecord (&records)[4 * PASSES]) {
  const int record = threadIdx.x, row = record * 16 / HEADS;
  if (record < 4 * PASSES) {
    const RequestRows owned = rows_of_request(batch, request);
    records[record].length = row < rows ? length_of_row(batch, request, owned, first_row + row) : 0;
  }
}
