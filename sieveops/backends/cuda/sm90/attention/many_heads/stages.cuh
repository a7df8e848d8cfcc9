// The many-heads kernel's shared memory, and how its value warps fill it with 16-bit keys.
//
// A stage holds 64 keys as panels of 64 dimensions, swizzled for wgmma. Each warp fetches 16 keys' worth of the four
// panels that its warpgroup multiplies. Quantised bytes land inside the chunks that they will widen into, so a thread
// converts only what it copied and needs no other buffer or barrier.
#pragma once
#include "sm90/attention/fragments.cuh"
#include "sm90/attention/merge.cuh"

constexpr int HEADS = 64;
constexpr int TILE = 64;
constexpr int STAGES = 3;
constexpr int THREADS = 384;
constexpr int PANEL_ROW_BYTES = 128;
constexpr int PANEL_BYTES = 64 * PANEL_ROW_BYTES;
constexpr int VALUE_PANELS = 8;
constexpr int HALF_PANELS = VALUE_PANELS / 2;
constexpr int LAST_PANEL = VALUE_PANELS * PANEL_BYTES;  // holds the keys' rope, and then their softmax weights
constexpr int STAGE_BYTES = LAST_PANEL + PANEL_BYTES;

struct StageBarriers {
  u64 filled;      // the keys are in place
  u64 weighted;    // their weights and the rescaling factors are
  u64 overtaken;   // the next tile's score instructions have been issued
  u64 drained[2];  // a value warpgroup has finished reading
};

struct Shared {
  union {
    u8 stages[STAGES][STAGE_BYTES];
    Partial<HEADS> partial;
  };
  u8 query_rope[PANEL_BYTES];
  uint4 query_end[2][HEADS];  // the last 16 dimensions before the rope, for which the registers have no room
  union {
    float2 factors[STAGES][HEADS / 2];
    u32 columns[2][THREADS / 32];
  };
  alignas(8) u16 seen[STAGES][4];
  StageBarriers barriers[STAGES];
  u64 query_read;  // the queries pass through the last stage
  RowView views[2];
  u32 used_columns[2];
  int first_source_tiles;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE u32 swizzled(int row, int chunk) { return row * PANEL_ROW_BYTES + ((chunk ^ row) & 7) * 16; }

// One key's place in the cache, held by the lanes with its number among the warp's 16.
struct KeyAddress {
  const u8* record;
  int scales_offset;
};

INLINE KeyAddress find_key(const Params& params, const Work& work, const Shared& shared, int tile, int warp) {
  const int which = tile >= shared.first_source_tiles;
  if (which) tile -= shared.first_source_tiles;
  const KeySource& source = params.sources[which];
  const u32 column = (first_tile_of(params, work, which) + tile * params.splits) * TILE + warp * 16 + lane_index() % 16;
  const int position = position_in_column(source, work.row, column, shared.used_columns[which]);
  const Location at = locate(source.batch, shared.views[which], position);
  return {record_at(source, at), CACHE == Format::fp8_v4 ? v4_scales_offset(source, at) : 0};
}

INLINE const u8* record_of_key(const KeyAddress& address, int key) {
  return reinterpret_cast<const u8*>(__shfl_sync(FULL_WARP, reinterpret_cast<u64>(address.record), key));
}

INLINE void fetch_plain_keys(const KeyAddress& address, u32 stage, int half, int warp) {
  const int chunk = lane_index() % 8;
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int key = pass * 4 + lane_index() / 8;
    const u8* record = record_of_key(address, key);
    const u8* from = record + half * HALF_PANELS * PANEL_ROW_BYTES + chunk * 16;
    const u32 to = stage + half * HALF_PANELS * PANEL_BYTES + swizzled(warp * 16 + key, chunk);
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS + ROPE; ++panel)
      if (panel < HALF_PANELS || half) copy_async<16>(to + panel * PANEL_BYTES, from + panel * PANEL_ROW_BYTES, record);
  }
}

// A thread has 16 dimensions of two keys in each panel: this chunk, and its neighbour 16 bytes away.
INLINE u32 quantized_chunk(u32 stage, int half, int warp) {
  return stage + half * HALF_PANELS * PANEL_BYTES + swizzled(warp * 16 + lane_index() / 4, lane_index() % 4 * 2);
}

INLINE bool is_quantized_panel(int half, int panel) {
  return CACHE == Format::fp8_mla || half == 0 || panel < HALF_PANELS - 1;
}

INLINE void fetch_quantized_keys(const KeyAddress& address, u32 stage, int half, int warp) {
  const int part = lane_index() % 4;
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const int key = pass * 8 + lane_index() / 4;
    const u8* record = record_of_key(address, key);
    const u32 to = quantized_chunk(stage, half, warp) + pass * 8 * PANEL_ROW_BYTES;
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; ++panel)
      if (is_quantized_panel(half, panel))
        copy_async<16>(to + panel * PANEL_BYTES, record + (half * HALF_PANELS + panel) * 64 + part * 16, record);
    if constexpr (CACHE == Format::fp8_v4)
      copy_async<4>(to ^ 16, record + __shfl_sync(FULL_WARP, address.scales_offset, key) + half * 4, record);
    else
      copy_async<8>(to ^ 16, record + MLA_SCALES_OFFSET + half * 8, record);
    if ((ROPE || CACHE == Format::fp8_v4) && half) {
      const u32 panel = stage + (ROPE ? LAST_PANEL : LAST_PANEL - PANEL_BYTES);
#pragma unroll
      for (int chunk = part; chunk < 8; chunk += 4)
        copy_async<16>(panel + swizzled(warp * 16 + key, chunk), record + (ROPE ? ROPE_OFFSET : V4_FP8_DIM) + chunk * 16,
                       record);
    }
  }
}

// Starts a tile's copies. Unseen keys become zeros.
INLINE void fetch_keys(const KeyAddress& address, Shared& shared, int stage, int half, int warp) {
  const u32 base = shared_address(shared.stages[stage]), filled = shared_address(&shared.barriers[stage].filled);
  if constexpr (QUANTIZED) fetch_quantized_keys(address, base, half, warp);
  else fetch_plain_keys(address, base, half, warp);
  const u32 seen = __ballot_sync(FULL_WARP, address.record != nullptr);
  if (half == 0 && lane_index() == 0) {
    shared.seen[stage][warp] = seen;
    if constexpr (!QUANTIZED) barrier_arrive(filled);
  }
  if constexpr (!QUANTIZED) arrive_after_copies(filled);
}

constexpr int FILL_ARRIVALS = QUANTIZED ? 256 : 256 + 4;

INLINE u32 multiply_bf16(u32 pair, u32 factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// The 2^120 that the moved bits lack is folded into the scale, unless a large scale would overflow with it.
template <bool LARGE>
INLINE void widen_key(u32 chunk, const float (&scales)[HALF_PANELS], int half) {
  constexpr float LACKING = 0x1p120f;
#pragma unroll
  for (int panel = 0; panel < HALF_PANELS; ++panel) {
    if (!is_quantized_panel(half, panel)) continue;
    const float scale = LARGE ? scales[panel] : scales[panel] * LACKING;
    const u32 factors = pack_bf16(scale, scale);
    const auto scaled = [factors](u32 pair) {
      return multiply_bf16(LARGE ? multiply_bf16(pair, pack_bf16(LACKING, LACKING)) : pair, factors);
    };
    const auto widened = [&](u32 first, u32 second) {
      return uint4{scaled(e4m3_bits_as_bf16<0, 1>(first)), scaled(e4m3_bits_as_bf16<2, 3>(first)),
                   scaled(e4m3_bits_as_bf16<0, 1>(second)), scaled(e4m3_bits_as_bf16<2, 3>(second))};
    };
    const uint4 raw = load_shared_chunk(chunk + panel * PANEL_BYTES);
    store_shared_chunk(chunk + panel * PANEL_BYTES, widened(raw.x, raw.y));
    store_shared_chunk((chunk ^ 16) + panel * PANEL_BYTES, widened(raw.z, raw.w));
  }
}

// Dequantises a tile whose copies have landed, and hands it to the score warps.
INLINE void widen_keys(Shared& shared, int stage, int half, int warp) {
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const u32 chunk = quantized_chunk(shared_address(shared.stages[stage]), half, warp) + pass * 8 * PANEL_ROW_BYTES;
    const uint4 stored = load_shared_chunk(chunk ^ 16);
    float scales[HALF_PANELS], largest = 0.0f;
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; ++panel) {
      scales[panel] = CACHE == Format::fp8_v4 ? ue8m0_to_float(stored.x >> panel * 8 & 0xff)
                                              : __uint_as_float(panel < 2 ? stored.x : stored.y);
      largest = fmaxf(largest, fabsf(scales[panel]));
    }
    if (largest > 128.0f) widen_key<true>(chunk, scales, half);
    else widen_key<false>(chunk, scales, half);
  }
  async_proxy_fence();
  barrier_arrive(shared_address(&shared.barriers[stage].filled));
}
