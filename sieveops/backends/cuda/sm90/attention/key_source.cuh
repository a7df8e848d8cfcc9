// The keys of one cache that the rows attend to.
#pragma once
#include "include/batch.cuh"

struct KeySource {
  BatchView batch;
  const u8* records;
  const int* indices;  // null for all that the row sees
  const int* counts;
  i64 page_stride, token_stride, index_stride;
  i64 width;  // of the indices
};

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

// One past the last of a thread's columns that names a position under `length`, or 0. A group of THREADS threads covers
// the THREADS * BATCH columns before `end`, with all their loads in flight at once.
template <int THREADS, int BATCH>
INLINE u32 last_used_column(const int* indices, u32 end, int thread, int length) {
  const int last = end - 1 - thread;
  u32 positions[BATCH], used = 0;
#pragma unroll
  for (int i = 0; i < BATCH; ++i) positions[i] = last >= i * THREADS ? indices[last - i * THREADS] : -1;
#pragma unroll
  for (int i = BATCH - 1; i >= 0; --i)
    if (positions[i] < length) used = last - i * THREADS + 1;
  return used;
}

// Null for a key that the row does not see.
INLINE const u8* record_at(const KeySource& source, Location at) {
  return at.page < 0 ? nullptr : source.records + at.page * source.page_stride + at.offset * source.token_stride;
}
