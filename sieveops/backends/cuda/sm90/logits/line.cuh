// Divides decode.cu's work among blocks, from a copy of the lengths in shared memory.
//
// Laid end to end, the tiles of all row groups form one line. Every block measures that line for itself and takes an
// equal share, so blocks exchange nothing.
#pragma once
#include "sm90/logits/params.cuh"

constexpr int TILE_KEYS = WARPS * WARP_KEYS;

// Bypasses L1, where a value that the previous kernel has yet to write would linger.
INLINE int peek(const int* address, bool wanted) {
  int value = -1;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p ld.relaxed.gpu.global.s32 %0, [%1];\n}"
               : "+r"(value)
               : "l"(address), "r"(+wanted)
               : "memory");
  return value;
}

// A thread's part of the batch's lengths and bounds. The launcher allows a request and two lengths for each thread.
struct Snapshot {
  static constexpr int LENGTH_WORDS = 2, WORDS = LENGTH_WORDS + 2;
  int words[WORDS];

  INLINE explicit Snapshot(const BatchView& batch) {
    const int lengths = batch.compress_ratio ? batch.num_requests : batch.num_rows;
    const int bounds = batch.bounds ? batch.num_requests + 1 : 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const int* const own = (i < LENGTH_WORDS ? batch.lengths : batch.bounds) + threadIdx.x;
      const int offset = (i < LENGTH_WORDS ? i : i - LENGTH_WORDS) * THREADS;
      words[i] = peek(own + offset, static_cast<int>(threadIdx.x) < (i < LENGTH_WORDS ? lengths : bounds) - offset);
    }
  }
};

struct Request {
  int row, rows;
  int length;  // no row is longer; 0 if there is none to score

  INLINE u32 group_tiles() const { return ceil_div<u32>(length, TILE_KEYS); }
};

// One warp's part of a tile.
struct Tile {
  int request, row, rows, position;
  const int* entry;  // of its page in the table; null past the length
};

struct Share {
  u32 first, count;
};

struct Line {
  int words[Snapshot::WORDS * THREADS];  // lengths, then bounds
  u32 starts[THREADS];  // of each request's tiles
  u32 warp_tiles[WARPS];

  // The batch as it was when the line was measured.
  INLINE BatchView view(BatchView batch) const {
    batch.lengths = words;
    batch.bounds = batch.bounds ? words + Snapshot::LENGTH_WORDS * THREADS : nullptr;
    return batch;
  }

  INLINE bool differs_from(const Snapshot& snapshot) const {
    int differences = 0;
#pragma unroll
    for (int i = 0; i < Snapshot::WORDS; ++i) differences |= snapshot.words[i] ^ words[i * THREADS + threadIdx.x];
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

  // All threads of the block call it, and all get the block's share.
  INLINE Share measure(const Params& params) {
    const Snapshot snapshot(params.batch);
#pragma unroll
    for (int i = 0; i < Snapshot::WORDS; ++i) words[i * THREADS + threadIdx.x] = snapshot.words[i];
    __syncthreads();
    const Request own = threadIdx.x < params.batch.num_requests ? request(params, threadIdx.x) : Request{};
    const u32 groups = own.rows > params.group_rows ? ceil_div<u32>(own.rows, params.group_rows) : 1;
    const u32 tiles = groups * own.group_tiles();
    u32 total;
    starts[threadIdx.x] = scan_block(tiles, warp_tiles, total) - tiles;
    __syncthreads();
    const u32 least = total / gridDim.x, longer = total % gridDim.x;
    return {blockIdx.x * least + min(blockIdx.x, longer), __shfl_sync(FULL_WARP, least + (blockIdx.x < longer), 0)};
  }

  // The tile at a place on the line.
  INLINE Tile tile_at(const Params& params, u32 place, int warp) const {
    int index = 0;
#pragma unroll 1
    for (int span = params.batch.num_requests; span > 1; span -= span / 2) {
      if (starts[index + span / 2] <= place) index += span / 2;
    }
    const Request owner = request(params, index);
    const u32 within = place - starts[index];
    const int group = owner.rows > params.group_rows ? within / owner.group_tiles() : 0;
    const int position = (within - group * owner.group_tiles()) * TILE_KEYS + warp * WARP_KEYS;
    const int earlier_rows = group * params.group_rows;
    const BatchView& batch = params.batch;
    const int* const entry = batch.table + index * batch.table_stride + (position >> batch.page_shift);
    return {index, owner.row + earlier_rows, min(owner.rows - earlier_rows, params.group_rows), position,
            position < owner.length ? entry : nullptr};
  }
};
