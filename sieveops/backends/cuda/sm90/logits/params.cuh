// The arguments and the shape of the logits kernel.
//
// A variant is made by HEADS (16, 32 or 64: what the head count is padded to), WARPGROUPS a block, PASSES (the most
// that one tile of keys gets), STAGES (tiles in flight for each warpgroup), BLOCKS_PER_SM and OUTPUT.
// REGULAR promises a plain decode step: a whole uniform batch, one group a request, and pages that hold a power of two
// of adjacent full-width keys, 32 at least.
#pragma once
#include "batch.cuh"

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
  int first_request;       // the owner of `first_row` in a uniform batch, else 0
  int groups_each;         // of a uniform batch's requests
  int num_groups;
  int skipped_length;  // rows no longer than this need not be written
  int keys_reused;     // whether several groups read the same keys
  int request_bits;    // enough to number the requests
  int prefetch_keys;   // how many adjacent keys each warp asks for ahead of the plan: a page, a part of one, or 0
};

enum class Output { fp32, fp16, bf16 };

constexpr int THREADS = 128 * WARPGROUPS;
constexpr int WARPS = THREADS / 32;
constexpr int ROW_BYTES = 128;  // of a key or a query head; narrower ones are padded with zeros
constexpr int TILE_KEYS = 128;  // 32 for each warp of a warpgroup
constexpr int PASS_COLUMNS = 64;
constexpr int PASS_ROWS = PASS_COLUMNS / HEADS;
constexpr int PASS_BYTES = PASS_COLUMNS * ROW_BYTES;
constexpr int GROUP_ROWS = PASSES * PASS_ROWS;
