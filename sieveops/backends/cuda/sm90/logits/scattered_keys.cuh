// Copies a warp's 32 keys from wherever each lies.
#pragma once
#include "sm90/logits/staging.cuh"

// Each lane has one key's offset. KEY_LANES lanes copy a key.
INLINE void copy_in_chunks(const Params& params, i64 key_offset, u32 seen, const Stage& stage) {
  const int lane = lane_index(), chunk = lane % KEY_LANES;
  const u32 wanted = chunk * 16 < params.dim ? seen >> lane / KEY_LANES : 0;
  const u32 first = first_chunk(stage);
#pragma unroll
  for (int i = 0; i < LANE_CHUNKS; ++i) {
    const u8* const key = params.keys + __shfl_sync(FULL_WARP, key_offset, KEYS_AT_ONCE * i + lane / KEY_LANES);
    copy::async_prefix(later_chunk(first, i), key + chunk * 16, (wanted >> KEYS_AT_ONCE * i & 1) * 16);
  }
}

// The same for keys that are not aligned to 16 bytes, as in pages of one or two. The whole warp copies a key.
INLINE void copy_in_words(const Params& params, i64 key_offset, u32 seen, const Stage& stage) {
  const int byte = lane_index() * 4;
  const u32 wanted = byte < params.dim ? seen : 0;
#pragma unroll 1
  for (int first = 0; first < WARP_KEYS; first += 8) {
    const u32 place = shared_address(stage.keys) + first * ROW_BYTES + byte;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u8* const word = params.keys + byte + __shfl_sync(FULL_WARP, key_offset, first + i);
      copy::async_cached<4>((place ^ i * 16) + i * ROW_BYTES, word, wanted >> first >> i & 1);
    }
  }
}

// Half of the warp copies an FP4 key.
INLINE void copy_fp4_in_words(const Params& params, i64 key_offset, u32 seen, const Stage& stage) {
  const int lane = lane_index();
#pragma unroll 4
  for (int first = 0; first < WARP_KEYS; first += 2) {
    const int key = first + lane / 16;
    const u8* const word = params.keys + lane % 16 * 4 + __shfl_sync(FULL_WARP, key_offset, key);
    copy::async_cached<4>(stage.keys + first * KEY_BYTES + lane * 4, word, seen >> key & 1);
  }
}

// Each lane has one key's place, whose page is yet to be checked. Returns a bit for each key that lies in the cache.
INLINE u32 copy_scattered_keys(const Params& params, Location at, const Stage& stage) {
  const bool is_seen = static_cast<u32>(at.page) < static_cast<u32>(params.batch.num_pages);
  const u32 seen = __ballot_sync(FULL_WARP, is_seen);
  if (seen) {
    const i64 page = is_seen ? at.page : 0, key_offset = page * params.key_page_stride + at.offset * params.key_stride;
    if constexpr (KEY_ALIGNMENT == 16) copy_in_chunks(params, key_offset, seen, stage);
    else if constexpr (FP4_KEYS) copy_fp4_in_words(params, key_offset, seen, stage);
    else copy_in_words(params, key_offset, seen, stage);
    const u8* const scale = params.scales + page * params.scale_page_stride + at.offset * params.scale_stride;
    copy::async_cached<4>(&stage.scales[lane_index()], scale, is_seen);
  }
  copy::commit();
  return seen;
}
