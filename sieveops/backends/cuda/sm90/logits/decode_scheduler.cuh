// Divides decode.cu's work among blocks, from a copy of the lengths in shared memory.
//
// The tiles of all row groups are numbered in order. Every block counts them for itself and takes an equal range, so
// blocks exchange nothing.
#pragma once
#include "sm90/logits/params.cuh"

constexpr int TILE_KEYS = WARPS * WARP_KEYS;

// A thread's part of the batch's lengths and bounds. The launcher allows a request and two lengths for each thread.
struct BatchSnapshot {
  static constexpr int LENGTH_WORDS = 2, WORDS = LENGTH_WORDS + 2;
  int words[WORDS];

  INLINE explicit BatchSnapshot(const BatchView& batch) {
    const int lengths = batch.compress_ratio ? batch.num_requests : batch.num_rows;
    const int bounds = batch.bounds ? batch.num_requests + 1 : 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const int* const own = (i < LENGTH_WORDS ? batch.lengths : batch.bounds) + threadIdx.x;
      const int offset = (i < LENGTH_WORDS ? i : i - LENGTH_WORDS) * THREADS;
      words[i] = memory::load_relaxed_if(
          own + offset, static_cast<int>(threadIdx.x) < (i < LENGTH_WORDS ? lengths : bounds) - offset);
    }
  }
};

struct Request {
  int row, rows;
  int length;  // no row is longer; 0 if there is none to score

  INLINE u32 group_tiles() const { return ceil_div<u32>(length, TILE_KEYS); }
};

// One warp's part of a tile.
struct TilePlace {
  int request, row, rows, position;
  const int* entry;  // of its page in the table; null past the length
};

struct TileRange {
  u32 first, count;
};

struct Scheduler {
  int words[BatchSnapshot::WORDS * THREADS];  // lengths, then bounds
  u32 starts[THREADS];                        // of each request's tiles
  u32 warp_tiles[WARPS];

  // The batch as it was when the tiles were counted.
  INLINE BatchView view(BatchView batch) const {
    batch.lengths = words;
    batch.bounds = batch.bounds ? words + BatchSnapshot::LENGTH_WORDS * THREADS : nullptr;
    return batch;
  }

  INLINE bool differs_from(const BatchSnapshot& snapshot) const {
    int differences = 0;
#pragma unroll
    for (int i = 0; i < BatchSnapshot::WORDS; ++i) differences |= snapshot.words[i] ^ words[i * THREADS + threadIdx.x];
    return differences;
  }

  INLINE Request request(const Params& params, int index) const {
    const BatchView& batch = params.batch;
    const RequestRows owned = rows_of_request(view(batch), index);
    const int row = clip_row(params, owned.first), end = clip_row(params, owned.end);
    int length = 0;
    if (batch.compress_ratio) {
      length = max(words[index], 0);
      if (batch.compress_ratio > 1) length = static_cast<u32>(length) / batch.compress_ratio;
    } else {
#pragma unroll 1
      for (int each = row; each < end; ++each) length = max(length, words[each]);
    }
    length = min(length, batch.limit);
    return {row, max(end - row, 0), row < end && length > params.skipped_length ? length : 0};
  }

  // All threads of the block call it, and all get the block's range.
  INLINE TileRange assign_range(const Params& params) {
    const BatchSnapshot snapshot(params.batch);
#pragma unroll
    for (int i = 0; i < BatchSnapshot::WORDS; ++i) words[i * THREADS + threadIdx.x] = snapshot.words[i];
    __syncthreads();
    const Request own = threadIdx.x < params.batch.num_requests ? request(params, threadIdx.x) : Request{};
    const u32 groups = own.rows > params.group_rows ? ceil_div<u32>(own.rows, params.group_rows) : 1;
    const u32 tiles = groups * own.group_tiles();
    u32 total;
    starts[threadIdx.x] = block::inclusive_sum(warp_tiles, tiles, total) - tiles;
    __syncthreads();
    const u32 least = total / gridDim.x, longer = total % gridDim.x;
    return {blockIdx.x * least + min(blockIdx.x, longer), __shfl_sync(FULL_WARP, least + (blockIdx.x < longer), 0)};
  }

  // The tile of this number.
  INLINE TilePlace tile_at(const Params& params, u32 number, int warp) const {
    int index = 0;
#pragma unroll 1
    for (int span = params.batch.num_requests; span > 1; span -= span / 2) {
      if (starts[index + span / 2] <= number) index += span / 2;
    }
    const Request owner = request(params, index);
    const u32 within = number - starts[index];
    const int group = owner.rows > params.group_rows ? within / owner.group_tiles() : 0;
    const int position = (within - group * owner.group_tiles()) * TILE_KEYS + warp * WARP_KEYS;
    const int earlier_rows = group * params.group_rows;
    const BatchView& batch = params.batch;
    const int* const entry = batch.table + index * batch.table_stride + (position >> batch.page_shift);
    return {index, owner.row + earlier_rows, min(owner.rows - earlier_rows, params.group_rows), position,
            position < owner.length ? entry : nullptr};
  }
};
