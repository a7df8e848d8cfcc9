// The loader warps: each turns its share of every tile's positions into addresses, and copies those keys' records.
#pragma once
#include "sm90/attention/few_heads/layout.cuh"

constexpr int KEYS_PER_LOADER = TILE / LOADERS;
constexpr int TILES_PER_LOOKUP = 32 / KEYS_PER_LOADER;  // each lane looks up one key of one of them
constexpr u32 ALL_OWN_KEYS = FULL_WARP >> (32 - KEYS_PER_LOADER);

INLINE bool elected() {
  u32 chosen;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}" : "=r"(chosen));
  return chosen;
}

// Keeps the work that leads to a value from sinking past the wait for the inputs.
template <class T>
INLINE void settle(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// Where one row's inputs lie; any of them may be null.
struct RowInputs {
  LengthSource length;
  const int *indices, *pages, *count, *start;

  // For a uniform batch this runs beside the previous kernel, and brings the inputs into L2, which is coherent.
  INLINE RowInputs(const KeySource& source, int row, u32 column) : length{}, pages(), start() {
    const BatchView& batch = source.batch;
    if (batch.bounds) wait_for_inputs();
    if (batch.limit) {
      const int request = request_of_row(batch, row);
      length = length_source(batch, request, rows_of_request(batch, request), row);
      if (batch.table) pages = batch.table + request * batch.table_stride;
      if (batch.starts) start = batch.starts + row;
    }
    indices = source.indices ? source.indices + row * source.index_stride : nullptr;
    count = source.counts ? source.counts + row : nullptr;
    const u32 entry = threadIdx.x % (LOADERS * 32) * 32;
    if (pages && static_cast<i64>(entry) * batch.page_size < batch.limit) prefetch_to_l2(pages + entry);
    if (indices && column < source.width) prefetch_to_l2(indices + column);
    if (length.stored) prefetch_to_l2(length.stored);
    settle(length.stored), settle(indices), settle(pages), settle(count), settle(start);
    wait_for_inputs();
  }

  INLINE int position(u32 column, u32 columns) const {
    int position = column < columns ? static_cast<int>(column) : -1;
    if (column < columns && indices) position = indices[column];
    return position;
  }
};

// Starts this loader's copies for a tile, whose records the lanes from `first_lane` on have.
INLINE void copy_tile(const u8* record, int scales_offset, u32 seen, int first_lane, u32 stage, int loader,
                      StageBarriers& barriers) {
  const int lane = lane_index(), first_key = loader * KEYS_PER_LOADER;
  const u32 filled = shared_address(&barriers.filled), row = stage + (first_key + lane % KEYS_PER_LOADER) * ROW_BYTES;
  const bool copies = record && lane / KEYS_PER_LOADER * KEYS_PER_LOADER == first_lane;
  const auto record_of = [&](int key) {
    return reinterpret_cast<const u8*>(__shfl_sync(FULL_WARP, reinterpret_cast<u64>(record), first_lane + key));
  };
  if constexpr (!QUANTIZED) {
    // Bulk copies cannot swizzle, and into padded rows they are 40% slower. Unseen keys become zeros.
#pragma unroll
    for (int pass = 0; pass < KEYS_PER_LOADER / 4; ++pass) {
      const int key = pass * 4 + lane / 8, byte = lane % 8 * 16;
      const u8* from = record_of(key);
#pragma unroll
      for (int line = 0; line < RECORD_BYTES; line += 128)
        copy_async<16>(stage + place_in_stage(first_key + key, byte) + line, from + byte + line, from);
    }
    hold_barrier_for_copies(filled);
  } else if (CACHE == Format::fp8_v4 && copies) {
    copy_async<V4_SCALE_BYTES>(row + RECORD_BYTES, record + scales_offset);
    hold_barrier_for_copies(filled);
  }
  __syncwarp();
  if (lane == 0) {
    reinterpret_cast<u8*>(&barriers.seen)[loader] = seen;
    barrier_arrive_expecting(filled, QUANTIZED ? __popc(seen) * RECORD_BYTES : 0);
  }
  __syncwarp();
  if (QUANTIZED && seen == ALL_OWN_KEYS) {
    // A bulk copy takes uniform operands, so lanes would issue theirs in a slow loop.
    const u8* records[KEYS_PER_LOADER];
#pragma unroll
    for (int key = 0; key < KEYS_PER_LOADER; ++key) records[key] = record_of(key);
    if (elected()) {
#pragma unroll
      for (int key = 0; key < KEYS_PER_LOADER; ++key)
        bulk_copy(stage + (first_key + key) * ROW_BYTES, records[key], RECORD_BYTES, filled);
    }
  } else if (QUANTIZED && copies) {
    bulk_copy(row, record, RECORD_BYTES, filled);
  }
}

// A block's first tile of the first cache is sent even if it is empty, so that every row has a last tile.
INLINE void load_source(const Params& params, const Work& work, int which, Shared& shared, int loader,
                        Ring& ring) {
  const KeySource& source = params.sources[which];
  const u32 tile_stride = params.splits * TILE, stride = TILES_PER_LOOKUP * tile_stride;
  u32 tile_column = first_tile_of(params, work, which) * TILE;
  u32 column = tile_column + lane_index() / KEYS_PER_LOADER * tile_stride + loader * KEYS_PER_LOADER +
               lane_index() % KEYS_PER_LOADER;
  const RowInputs inputs(source, work.row, column);
  const int position = inputs.position(column, source.width);
  int later = inputs.position(column + stride, source.width);
  const int count = inputs.count ? *inputs.count : source.width, start = inputs.start ? *inputs.start : 0;
  const RowView view = {0, read_length(source.batch, inputs.length), start, inputs.pages};
  const u32 columns = usable_columns(source, view.length, count), end = which ? columns : max(columns, tile_column + 1);
  Location next = look_up(source.batch, view, column < columns ? position : -1);
#pragma unroll 1
  while (tile_column < end) {
    const Location at = within_cache(source.batch, next);
    const u8* record = record_at(source, at);
    const u32 found = __ballot_sync(FULL_WARP, at.page >= 0);
#pragma unroll 1
    for (int lane = 0; lane < 32 && tile_column < end; lane += KEYS_PER_LOADER, tile_column += tile_stride) {
      StageBarriers& barriers = shared.barriers[ring.stage];
      wait_on(barriers.drained, ring.parity ^ 1);
      copy_tile(record, v4_scales_offset(source, at), found >> lane & ALL_OWN_KEYS, lane,
                shared_address(shared.tiles[ring.stage]), loader, barriers);
      ring.advance();
      if (lane == 0) {  // pages are read one lookup ahead, and positions two
        column += stride;
        next = look_up(source.batch, view, column < columns ? later : -1);
        later = inputs.position(column + stride, columns);
      }
    }
  }
}

INLINE void load_rows(const Params& params, Shared& shared, int loader) {
  Ring ring = {ring_length(params)};
  for (Turn turn(params); turn.remains(params); turn.advance()) {
#pragma unroll 1
    for (int which = 0; which < params.num_sources; ++which)
      load_source(params, turn.work(params), which, shared, loader, ring);
  }
  if constexpr (CACHE != Format::fp8_mla) copies_commit(), copies_wait<0>();
}
