// A Batch on the device: which positions a row sees, and where they lie. No value in its tensors can lead outside them.
#pragma once
#include "include/common.cuh"

struct BatchView {
  const int* lengths;  // per row, or per request when causal; null when indices are slots
  const int* table;    // null when packed
  const int* bounds;   // cu_seqlens_q; null when uniform
  const int* starts;
  i64 table_stride;
  i64 num_slots;
  int num_rows;
  int num_requests;
  int rows_each;       // of a uniform batch
  int compress_ratio;  // 0 unless causal
  int limit;           // what every length is clamped to; when it is 0 no tensor may be read
  int page_size;
  int page_shift;  // log2 of the page size, or -1
  int num_pages;
};

// The rows [first, end) of one request. With bad bounds they may lie anywhere, or be reversed.
struct RequestRows {
  int first, end;
};

struct RowView {
  int request;
  int length;        // clamped; 0 for a padding row
  int start;         // the slot of position 0, when packed
  const int* pages;  // the request's row of the table; null when packed
};

// Where a position lies. `page` is negative if the row does not see it.
struct Location {
  int page, offset;
};

INLINE RequestRows rows_of_request(const BatchView& batch, int request) {
  if (batch.bounds) return {batch.bounds[request], batch.bounds[request + 1]};
  return {request * batch.rows_each, (request + 1) * batch.rows_each};
}

// The last request that begins at or before `row`, or request 0. All lanes of a warp call it with the same row.
INLINE int request_of_row(const BatchView& batch, int row) {
  if (!batch.bounds) return batch.rows_each == 1 ? row : row / batch.rows_each;
  int low = 0;
  for (int span = batch.num_requests; span > 1;) {
    const int step = ceil_div(span, 32), probe = lane_index() * step;
    const u32 begun = __ballot_sync(FULL_WARP, probe < span && batch.bounds[low + probe] <= row);
    const int skipped = (31 - __clz(begun | 1)) * step;
    low += skipped;
    span = min(step, span - skipped);
  }
  return low;
}

// Where a row's length comes from. A uniform batch's is known before the inputs are.
struct LengthSource {
  const int* stored;  // null when indices are slots
  int later_rows;     // of a causal request
  int limit;          // 0 for a padding row
};

// Needs `batch.limit > 0` and a row below `batch.num_rows`.
INLINE LengthSource length_source(const BatchView& batch, int request, RequestRows rows, int row) {
  const bool owned = row >= rows.first && row < rows.end;
  return {batch.lengths ? batch.lengths + (batch.compress_ratio ? request : row) : nullptr,
          batch.compress_ratio && owned ? rows.end - 1 - row : 0, owned ? batch.limit : 0};
}

INLINE int read_length(const BatchView& batch, const LengthSource& source) {
  const u32 tokens = max(source.stored ? *source.stored : source.limit, source.later_rows) - source.later_rows;
  return min(batch.compress_ratio > 1 ? tokens / batch.compress_ratio : tokens, source.limit);
}

INLINE int length_of_row(const BatchView& batch, int request, RequestRows rows, int row) {
  return read_length(batch, length_source(batch, request, rows, row));
}

// All lanes of a warp call it with the same row.
INLINE RowView view_row(const BatchView& batch, int row) {
  if (batch.limit == 0) return {0, 0, 0, nullptr};
  const int request = request_of_row(batch, row);
  return {request, length_of_row(batch, request, rows_of_request(batch, request), row),
          batch.starts ? batch.starts[row] : 0, batch.table ? batch.table + request * batch.table_stride : nullptr};
}

INLINE Location split_by_page(const BatchView& batch, u32 index) {
  const u32 page = batch.page_shift >= 0 ? index >> batch.page_shift : index / static_cast<u32>(batch.page_size);
  return {static_cast<int>(page), static_cast<int>(index - page * batch.page_size)};
}

// The first half of `locate`, which does not wait for the table's entry: the page may still be too large.
INLINE Location look_up(const BatchView& batch, const RowView& row, int position) {
  if (static_cast<u32>(position) >= static_cast<u32>(row.length)) return {-1, 0};
  if (!row.pages) {
    const i64 slot = static_cast<i64>(row.start) + position;
    return slot >= 0 && slot < batch.num_slots ? split_by_page(batch, static_cast<u32>(slot)) : Location{-1, 0};
  }
  const Location logical = split_by_page(batch, position);
  return {row.pages[logical.page], logical.offset};
}

INLINE Location within_cache(const BatchView& batch, Location at) {
  return {at.page < batch.num_pages ? at.page : -1, at.offset};
}

INLINE Location locate(const BatchView& batch, const RowView& row, int position) {
  return within_cache(batch, look_up(batch, row, position));
}
