// The producer warps: each turns its share of every tile's positions into addresses, and copies those keys' records.
#pragma once
#include "sm90/attention/few_heads/shared.cuh"
#include "sm90/attention/padding.cuh"

constexpr int KEYS_PER_PRODUCER = TILE / PRODUCERS;
constexpr int TILES_PER_LOOKUP = 32 / KEYS_PER_PRODUCER;  // each lane looks up one key of one of them
constexpr u32 ALL_OWN_KEYS = FULL_WARP >> (32 - KEYS_PER_PRODUCER);
enum : bool { COPIES_IN_BULK = QUANTIZED || MICROSCALED };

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
    const u32 entry = threadIdx.x % (PRODUCERS * 32) * 32;
    if (pages && static_cast<i64>(entry) * batch.page_size < batch.limit) memory::prefetch(pages + entry);
    if (indices && column < source.width) memory::prefetch(indices + column);
    if (length.stored) memory::prefetch(length.stored);
    registers::pin_global(length.stored), registers::pin_global(indices), registers::pin_global(pages),
        registers::pin_global(count), registers::pin_global(start);
    wait_for_inputs();
  }

  INLINE int position(u32 column, u32 columns) const {
    int position = column < columns ? static_cast<int>(column) : -1;
    if (column < columns && indices) position = indices[column];
    return position;
  }
};

// Starts this producer's copies for a tile, whose records the lanes from `first_lane` on have.
INLINE void copy_tile(const u8* record, int scales_offset, u32 seen, int first_lane, u32 stage, int producer,
                      StageBarriers& barriers, mbarrier::Barrier& arrival, int bytes) {
  const int lane = lane_index(), first_key = producer * KEYS_PER_PRODUCER;
  const u32 full = shared_address(&arrival), row = stage + (first_key + lane % KEYS_PER_PRODUCER) * ROW_BYTES;
  const bool copies = record && lane / KEYS_PER_PRODUCER * KEYS_PER_PRODUCER == first_lane;
  const auto record_of = [&](int key) {
    return reinterpret_cast<const u8*>(__shfl_sync(FULL_WARP, reinterpret_cast<u64>(record), first_lane + key));
  };
  if constexpr (!COPIES_IN_BULK) {
    // Bulk copies cannot swizzle, and into padded rows they are 40% slower. Unseen keys become zeros.
#pragma unroll
    for (int pass = 0; pass < KEYS_PER_PRODUCER / 4; ++pass) {
      const int key = pass * 4 + lane / 8, byte = lane % 8 * 16;
      const u8* from = record_of(key);
#pragma unroll
      for (int line = 0; line < RECORD_BYTES; line += 128)
        copy::async(stage + place_in_stage(first_key + key, byte) + line, from + byte + line, from);
    }
    mbarrier::hold_for_copies(barriers.full);
  } else if (SCALES_APART && copies) {
    copy::async_cached<SCALE_SECTION_BYTES>(row + RECORD_BYTES, record + scales_offset);
    mbarrier::hold_for_copies(barriers.full);
  }
  __syncwarp();
  if (lane == 0) {
    reinterpret_cast<u8*>(&barriers.seen)[producer] = seen;
    mbarrier::arrive_expecting(arrival, COPIES_IN_BULK ? __popc(seen) * bytes : 0);
  }
  __syncwarp();
  if (COPIES_IN_BULK && seen == ALL_OWN_KEYS) {
    // A bulk copy takes uniform operands, so lanes would issue theirs in a slow loop.
    const u8* records[KEYS_PER_PRODUCER];
#pragma unroll
    for (int key = 0; key < KEYS_PER_PRODUCER; ++key) records[key] = record_of(key);
    if (warp::elect()) {
#pragma unroll
      for (int key = 0; key < KEYS_PER_PRODUCER; ++key)
        copy::bulk(stage + (first_key + key) * ROW_BYTES, records[key], bytes, full);
    }
  } else if (COPIES_IN_BULK && copies) {
    copy::bulk(row, record, bytes, full);
  }
}

// Tells the value warps what an empty stage is about to hold, and returns the barrier that hands it to them.
INLINE mbarrier::Barrier& announce(Shared& shared, int stage, int producer, Landing::Contents contents) {
  copy::fence_async_proxy();  // the value warps have written to the stage
  if (producer == 0 && lane_index() == 0) shared.landings()[stage].contents = contents;
  return shared.landings()[stage].landed;
}

// A block's first tile of the first cache is sent even if it is empty, so that every row has a last tile.
INLINE void produce_source(const Params& params, const Task& task, int which, Shared& shared, int producer,
                           PipelineState& pipeline) {
  const KeySource& source = params.sources[which];
  const u32 tile_stride = params.splits * TILE, stride = TILES_PER_LOOKUP * tile_stride;
  u32 tile_column = first_tile_of<TILE>(params, task, which) * TILE;
  u32 column = tile_column + lane_index() / KEYS_PER_PRODUCER * tile_stride + producer * KEYS_PER_PRODUCER +
               lane_index() % KEYS_PER_PRODUCER;
  const RowInputs inputs(source, task.row, column);
  const int position = inputs.position(column, source.width);
  int later = inputs.position(column + stride, source.width);
  const u32 last = last_position<FEWEST_COLUMNS_TO_TRIM>(params, source, inputs.indices);
  const int count = inputs.count ? *inputs.count : source.width, start = inputs.start ? *inputs.start : 0;
  const RowView view = {0, read_length(source.batch, inputs.length), start, inputs.pages};
  const u32 used = trim_padding(source, inputs.indices, usable_columns(source, view.length, count), view.length, last,
                                shared.used_by_producer, PRODUCER_BARRIER);
  const u32 columns = columns_in_range(params, task, which, used);
  const u32 end = which ? columns : max(columns, tile_column + 1);
  Location next = look_up(source.batch, view, column < columns ? position : -1);
#pragma unroll 1
  while (tile_column < end) {
    const Location at = within_cache(source.batch, next);
    const u8* record = record_at(source, at);
    const u32 found = __ballot_sync(FULL_WARP, at.page >= 0);
    // Widened tiles leave a split row's pipeline little room for those on their way.
    if (MICROSCALED && is_split(params) && record) prefetch_record(record, is_fp4(params, which));
#pragma unroll 1
    for (int lane = 0; lane < 32 && tile_column < end; lane += KEYS_PER_PRODUCER, tile_column += tile_stride) {
      StageBarriers& barriers = shared.barriers[pipeline.stage];
      mbarrier::wait(barriers.empty, pipeline.parity ^ 1);
      const bool fp4 = is_fp4(params, which);
      const Landing::Contents contents = fp4 ? Landing::FP4_RECORDS : Landing::FP8_RECORDS;
      mbarrier::Barrier& arrival = MICROSCALED ? announce(shared, pipeline.stage, producer, contents) : barriers.full;
      copy_tile(record, distance_to_scales(source, at), found >> lane & ALL_OWN_KEYS, lane,
                shared_address(shared.tiles[pipeline.stage]), producer, barriers, arrival, record_bytes(fp4));
      pipeline.advance();
      if (lane == 0) {  // pages are read one lookup ahead, and positions two
        column += stride;
        next = look_up(source.batch, view, column < columns ? later : -1);
        later = inputs.position(column + stride, columns);
      }
    }
  }
}

INLINE void produce_rows(const Params& params, Shared& shared, int producer) {
  PipelineState pipeline = {pipeline_stages(params)};
  for (Scheduler scheduler(params); scheduler.has_task(params); scheduler.advance(params)) {
#pragma unroll 1
    for (int which = 0; which < params.num_sources; ++which)
      produce_source(params, scheduler.task(params), which, shared, producer, pipeline);
  }
  if constexpr (MICROSCALED) {
    mbarrier::wait(shared.barriers[pipeline.stage].empty, pipeline.parity ^ 1);
    mbarrier::Barrier& arrival = announce(shared, pipeline.stage, producer, Landing::NO_MORE_TILES);
    if (lane_index() == 0) mbarrier::arrive(arrival);
  }
  if constexpr (!COPIES_IN_BULK || SCALES_APART) copy::commit(), copy::wait<0>();
}
