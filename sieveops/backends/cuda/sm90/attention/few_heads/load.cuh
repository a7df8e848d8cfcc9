// The loader warps: each turns its share of every tile's positions into addresses, and copies those keys' records.
#pragma once
#include "sm90/attention/few_heads/layout.cuh"

constexpr int KEYS_PER_LOADER = TILE / LOADERS;
constexpr int TILES_PER_LOOKUP = 32 / KEYS_PER_LOADER;  // each lane looks up one key of one of them

INLINE bool elected() {
  u32 chosen;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}" : "=r"(chosen));
  return chosen;
}

INLINE u32 seen_keys(const StageBarriers& barriers) {
  const u32 bytes = *reinterpret_cast<const u32*>(barriers.seen);
  return KEYS_PER_LOADER == 8 ? bytes : __byte_perm(bytes | bytes >> 4, 0, 0x4420);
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

INLINE void load_keys(const Params& params, const Work& work, Shared& shared, int loader) {
  const int own_tile = lane_index() / KEYS_PER_LOADER, key = loader * KEYS_PER_LOADER + lane_index() % KEYS_PER_LOADER;
  const u32 tile_stride = params.splits * TILE, stride = TILES_PER_LOOKUP * tile_stride;
  const u64 policy = evict_normal_policy();
  Ring<STAGES> ring;
  int stamp = 4;
#pragma unroll 1
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    u32 tile_column = first_tile_of(params, work, which) * TILE, column = tile_column + own_tile * tile_stride + key;
    const RowInputs inputs(source, work.row, column);
    STAMP(1);
    const int position = inputs.position(column, source.width);
    int later = inputs.position(column + stride, source.width);
    const int count = inputs.count ? *inputs.count : source.width, start = inputs.start ? *inputs.start : 0;
    const RowView view = {0, read_length(source.batch, inputs.length), start, inputs.pages};
    const u32 columns = usable_columns(source, view.length, count);
    Location next = look_up(source.batch, view, column < columns ? position : -1);
#pragma unroll 1
    while (tile_column < columns) {
      // Positions are read two lookups ahead, and pages one.
      const Location at = within_cache(source.batch, next);
      const u8* record = record_at(source, at);
      const u32 found = __ballot_sync(FULL_WARP, at.page >= 0);
      column += stride;
#pragma unroll 1
      for (int tile = 0; tile < TILES_PER_LOOKUP && tile_column < columns; ++tile, tile_column += tile_stride) {
        StageBarriers& barriers = shared.barriers[ring.stage];
        const u32 filled = shared_address(&barriers.filled), stage = shared_address(shared.tiles[ring.stage]);
        const u32 seen = found >> (tile * KEYS_PER_LOADER) & ((1 << KEYS_PER_LOADER) - 1);
        const bool copies = tile == own_tile && at.page >= 0;
        if (ring.stage == PRIVATE_STAGES) barrier_wait(shared_address(&shared.query_read), 0);
        barrier_wait(shared_address(&barriers.drained), ring.parity ^ 1);
        STAMP(stamp); ++stamp;
        if (CACHE == Format::fp8_v4 && copies) {
          copy_async<V4_SCALE_BYTES>(stage + key * ROW_BYTES + RECORD_BYTES, record + v4_scales_offset(source, at));
          if (ISSUE != 2) hold_barrier_for_copies(filled);
        }
#if ISSUE == 2
#pragma unroll
        for (int pass = 0; pass < KEYS_PER_LOADER / 4; ++pass) {
          const int own = pass * 4 + lane_index() / 8;
          const u8* from = reinterpret_cast<const u8*>(__shfl_sync(FULL_WARP, reinterpret_cast<u64>(record), tile * KEYS_PER_LOADER + own));
          const u32 to = stage + (loader * KEYS_PER_LOADER + own) * ROW_BYTES + lane_index() % 8 * 16;
          if (from) {
#pragma unroll
            for (int byte = 0; byte < RECORD_BYTES; byte += 128)
              if (byte + 128 <= RECORD_BYTES || byte + lane_index() % 8 * 16 < RECORD_BYTES) copy_async<16>(to + byte, from + lane_index() % 8 * 16 + byte);
          }
        }
        hold_barrier_for_copies(filled);
#endif
        __syncwarp();
        if (lane_index() == 0) {
          barriers.seen[loader] = seen;
          barrier_arrive_expecting(filled, ISSUE == 2 ? 0 : __popc(seen) * RECORD_BYTES);
        }
        __syncwarp();
#if ISSUE == 0
        if (copies) bulk_copy(stage + key * ROW_BYTES, record, RECORD_BYTES, filled, policy);
#elif ISSUE == 1
        u64 records[KEYS_PER_LOADER];
#pragma unroll
        for (int i = 0; i < KEYS_PER_LOADER; ++i)
          records[i] = __shfl_sync(FULL_WARP, reinterpret_cast<u64>(record), tile * KEYS_PER_LOADER + i);
        if (seen == (1 << KEYS_PER_LOADER) - 1) {
          if (elected()) {
#pragma unroll
            for (int i = 0; i < KEYS_PER_LOADER; ++i)
              bulk_copy(stage + (loader * KEYS_PER_LOADER + i) * ROW_BYTES, reinterpret_cast<const u8*>(records[i]),
                        RECORD_BYTES, filled, policy);
          }
        } else if (copies) {
          bulk_copy(stage + key * ROW_BYTES, record, RECORD_BYTES, filled, policy);
        }
#endif
        ring.advance();
        if (tile == 0) {
          next = look_up(source.batch, view, column < columns ? later : -1);
          later = inputs.position(column + stride, columns);
        }
      }
    }
  }
  STAMP(2);
  if constexpr (CACHE == Format::fp8_v4 || ISSUE == 2) copies_commit(), copies_wait<0>();
}
