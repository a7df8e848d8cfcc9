// What both attention kernels are given, and which part of it a block takes.
//
// A cluster takes one query row and one group of heads. Its blocks deal the row's tiles of keys out in turn.
// The variant is FORMAT and ROPE, which says whether keys have 64 more dimensions than the 512 of the values.
#pragma once
#include "include/async.cuh"
#include "include/batch.cuh"

enum class Format { bf16, fp16, fp8_mla, fp8_v4 };

constexpr Format CACHE = Format::FORMAT;
constexpr bool QUANTIZED = CACHE == Format::fp8_mla || CACHE == Format::fp8_v4;
constexpr int VALUE_DIM = 512;
constexpr int TAIL_DIM = 64;  // a query's last dimensions, which may lie in a tensor of their own
constexpr int KEY_DIM = VALUE_DIM + (ROPE ? TAIL_DIM : 0);

// Where a token's parts lie in its record. V4's scales lie apart, after all the records of the page.
constexpr int MLA_SCALES_OFFSET = 512;
constexpr int ROPE_OFFSET = QUANTIZED ? 528 : 1024;
constexpr int V4_FP8_DIM = 448;
constexpr int V4_SCALE_BYTES = 8;
constexpr int RECORD_BYTES = CACHE == Format::fp8_v4 ? 576 : ROPE_OFFSET + (ROPE ? 2 * TAIL_DIM : 0);

struct KeySource {
  BatchView batch;
  const u8* records;
  const int* indices;  // null for all that the row sees
  const int* counts;
  i64 page_stride, token_stride, index_stride;
  i64 width;           // of the indices
};

struct HeadRows {
  u16* data;
  i64 row_stride, head_stride;

  INLINE u16* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

struct Params {
  KeySource sources[2];
  HeadRows q, q_tail, out;
  const float* sink;
  float* lse;
  float* max;
  float scale_log2;  // the softmax scale times log2(e): scores are kept in base 2
  int num_sources, heads, head_groups, splits;
  u32 first_task, end_task;  // this launch's; a task is one group of heads of one row
};

// A place in a ring of stages, with the parity of its barriers' current phase.
struct Ring {
  int length;
  int stage = 0;
  u32 parity = 0;

  INLINE int previous() const { return stage ? stage - 1 : length - 1; }
  INLINE void advance(int steps = 1) {
    if ((stage += steps) >= length) stage -= length, parity ^= 1;
  }
};

struct Work {
  int row, first_head, split;
};

// Heads past the last one repeat it; their results are dropped.
INLINE const u16* query_at(const Params& params, int row, int head, int dim) {
  head = min(head, params.heads - 1);
  constexpr int TAIL = KEY_DIM - TAIL_DIM;
  return dim < TAIL ? params.q.at(row, head) + dim : params.q_tail.at(row, head) + (dim - TAIL);
}

// How many of a row's columns may name a key.
INLINE u32 usable_columns(const KeySource& source, int length, int count) {
  const int columns = max(min(static_cast<int>(source.width), count), 0);
  return source.indices && length ? columns : min(columns, length);
}

INLINE u32 columns_of(const KeySource& source, const RowView& view, int row) {
  return usable_columns(source, view.length, source.counts ? source.counts[row] : static_cast<int>(source.width));
}

INLINE int position_in_column(const KeySource& source, int row, u32 column, u32 columns) {
  if (column >= columns) return -1;
  return source.indices ? source.indices[row * source.index_stride + column] : static_cast<int>(column);
}

// The second cache is dealt from the last block backwards, to even out the remainders.
INLINE u32 first_tile_of(const Params& params, const Work& work, int source) {
  return source ? params.splits - 1 - work.split : work.split;
}

template <int KEYS>
INLINE int tiles_of(const Params& params, const Work& work, int source, u32 columns) {
  return (ceil_div<u32>(columns, KEYS) + params.splits - 1 - first_tile_of(params, work, source)) / params.splits;
}

// Null for a key that the row does not see.
INLINE const u8* record_at(const KeySource& source, Location at) {
  return at.page < 0 ? nullptr : source.records + at.page * source.page_stride + at.offset * source.token_stride;
}

// The distance from a V4 record to its scales.
INLINE int v4_scales_offset(const KeySource& source, Location at) {
  return (source.batch.page_size - at.offset) * RECORD_BYTES + at.offset * V4_SCALE_BYTES;
}

INLINE float ue8m0_to_float(u32 byte) { return __uint_as_float(max(byte << 23, 1u << 22)); }

// Two e4m3 bytes of `word` as a bf16 pair, 2^120 times too small: the sign and the other 7 bits just move.
template <int LOW_BYTE, int HIGH_BYTE>
INLINE u32 e4m3_bits_as_bf16(u32 word) {
  constexpr u32 SIGN_EXTENDED = LOW_BYTE * 0x11 + HIGH_BYTE * 0x1100 + 0x8080;
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(SIGN_EXTENDED));
  return pair * 16 & 0x87f087f0u;
}

INLINE u32 pack_elements(float low, float high) {
  return CACHE == Format::fp16 ? pack_fp16(low, high) : pack_bf16(low, high);
}

INLINE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts the chain of index, table entry and key from L2 instead of memory. L2 is coherent, so this may run before
// the inputs are written.
template <int HEADS, int THREADS>
INLINE void prefetch_inputs(const Params& params, const Work& work) {
  constexpr int INTS_PER_LINE = 32, LINES_PER_HEAD = KEY_DIM / 64;
  const KeySource& source = params.sources[0];
  const BatchView& batch = source.batch;
  const int entry = threadIdx.x * INTS_PER_LINE;
  if (source.indices && entry < source.width) prefetch_to_l2(source.indices + work.row * source.index_stride + entry);
  if (batch.table && !batch.bounds && static_cast<i64>(entry) * batch.page_size < batch.limit) {
    const int request = work.row / batch.rows_each;
    prefetch_to_l2(batch.table + request * batch.table_stride + entry);
    if (entry == 0) prefetch_to_l2(batch.lengths + (batch.compress_ratio ? request : work.row));
  }
  for (int line = threadIdx.x; line < HEADS * LINES_PER_HEAD; line += THREADS)
    prefetch_to_l2(query_at(params, work.row, work.first_head + line / LINES_PER_HEAD, line % LINES_PER_HEAD * 64));
}
