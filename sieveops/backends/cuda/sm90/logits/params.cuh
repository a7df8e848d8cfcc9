// The arguments and the shape of both logits kernels, which compute, for fp8 queries and keys,
//   logits[t, p] = scale(p) * sum_h weights[t, h] * relu(q[t, h] . key(p)).
//
// A warpgroup holds a tile of keys in registers, where it meets a group of rows in passes of 64 (row, head) pairs.
// A variant is made by HEADS (16, 32 or 64: what the head count is padded to), WARPGROUPS a block, PASSES (the most
// that one tile gets), OUTPUT, KEY_ELEMENT and SCALE_ELEMENT (elements), and KEY_ALIGNMENT (16 or 4 bytes).
// FP4 keys are widened as they are read (fp4_keys.cuh), and their SCALE_ELEMENT is the fp32 that they then have.
#pragma once
#include "include/batch.cuh"
#include "include/block.cuh"
#include "include/codec.cuh"
#include "include/memory.cuh"

struct Params {
  BatchView batch;
  const u8* q;  // at row 0, whatever `first_row` is; so are the weights
  const float* weights;
  void* out;  // at `first_row`
  const u8* keys;
  const u8* scales;
  i64 q_row_stride, q_head_stride, weights_stride, out_stride;
  i64 key_page_stride, key_stride, scale_page_stride, scale_stride;
  i64 clean_width;  // columns from a row's length up to here become -inf
  int heads;
  int dim;
  int first_row, end_row;  // the rows to score
  int skipped_length;      // rows no longer than this need not be written
  int group_rows;          // the most that meet one tile
  // The rest is for general.cu.
  int first_request;  // the owner of `first_row` in a uniform batch, else 0
  int groups_each;    // of a uniform batch's requests
  int num_groups;
};

constexpr int THREADS = 128 * WARPGROUPS;
constexpr int WARPS = THREADS / 32;
constexpr int ROW_BYTES = 128;  // of a key or a query head; narrower ones are padded with zeros
enum : bool { FP4_KEYS = KEY_ELEMENT == codec::E2M1 };
enum : int { KEY_BYTES = FP4_KEYS ? ROW_BYTES / 2 : ROW_BYTES };  // as stored
constexpr int WARP_KEYS = 32;
constexpr int PASS_COLUMNS = 64;
constexpr int PASS_ROWS = PASS_COLUMNS / HEADS;
constexpr int PASS_BYTES = PASS_COLUMNS * ROW_BYTES;

// What a warp is to do with 32 keys.
struct alignas(16) WarpTile {
  int row;  // the group's first
  int rows;
  int position;  // of the first key
  u32 seen;      // a bit for each key that lies in the cache
};

INLINE int clip_row(const Params& params, int row) { return min(max(row, params.first_row), params.end_row); }
