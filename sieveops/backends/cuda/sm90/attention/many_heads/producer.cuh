// How a value warp fills its group of a stage: with queries, with 16-bit keys, or with fp8 keys that it then widens.
#pragma once
#include "sm90/attention/many_heads/shared.cuh"

// Eight lanes copy a row, so a lane has a part in two of its group's rows.
struct Records {
  const u8* of_pass[2];
};

INLINE u32 row_of_pass(int pass, u32 lane = lane_index()) { return pass * 4 + lane / 8; }

// The first eight lanes hold the keys' addresses.
INLINE Records spread_records(const KeyAddress& address) {
  const auto in_lane = [&](int lane) { return __shfl_sync(FULL_WARP, reinterpret_cast<u64>(address.record), lane); };
  return {reinterpret_cast<const u8*>(in_lane(row_of_pass(0))), reinterpret_cast<const u8*>(in_lane(row_of_pass(1)))};
}

// Copies a row of 16-bit values whose last 64 lie at `tail`. An absent row becomes zeros.
INLINE void copy_row(u32 stage, int warp, int pass, const void* row, const void* tail, bool present) {
  constexpr int ATOMS = KEY_DIM / 64;
  const int chunk = registers::fresh_lane_index() % 8;
  const u32 place = stage + in_panel(row_of_pass(pass), chunk);
#pragma unroll
  for (int atom = 0; atom < ATOMS; ++atom) {
    const u32 to = atom < GROUP_ATOMS ? warp * GROUP_BYTES + atom * ATOM_BYTES : PANEL_OFFSET + warp * ATOM_BYTES;
    const u8* from = atom < ATOMS - 1 ? static_cast<const u8*>(row) + atom * LINE_BYTES : static_cast<const u8*>(tail);
    copy::async(place + to, from + chunk * 16, present);
  }
}

INLINE void fetch_queries(const Params& params, const Task& task, u32 stage, int warp) {
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const int head = task.first_head + warp * 8 + row_of_pass(pass);
    const u16* tail = query_at(params, task.row, head, KEY_DIM - TAIL_DIM);
    copy_row(stage, warp, pass, query_at(params, task.row, head, 0), tail, true);
  }
}

INLINE void fetch_plain_keys(const Records& records, u32 stage, int warp) {
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const u8* record = records.of_pass[pass];
    copy_row(stage, warp, pass, record, record + 2 * (KEY_DIM - TAIL_DIM), record);
  }
}

// A quantised record is copied as the whole lines of memory that it touches, each to the key's row of one atom:
// copies that shift bytes within a line take several times as long. It is then widened in place.
constexpr bool PLAIN_VALUES = FP8_DIM < VALUE_DIM;  // whether the last 64 values are 16 bits wide
constexpr int FIRST_RAW_ATOM = 2;
constexpr int SEGMENTS = VALUE_DIM / LINE_BYTES;

INLINE u32 shift_of(const u8* record) { return reinterpret_cast<u64>(record) % LINE_BYTES; }

// Where in their first lines a lane's two records begin, a byte each.
INLINE u32 shifts_of(const Records& records) {
  return shift_of(records.of_pass[0]) | shift_of(records.of_pass[1]) << 8;
}

INLINE void fetch_quantized_keys(const Records& records, const KeyAddress& address, u32 stage, int warp) {
  const u32 lane = registers::fresh_lane_index(), own = lane % 8 * 16;
  const u32 group = stage + warp * GROUP_BYTES;
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const u8* record = records.of_pass[pass];
    const int first = own - shift_of(record);
    const u8* from = reinterpret_cast<const u8*>(reinterpret_cast<u64>(record) / LINE_BYTES * LINE_BYTES + own);
    const u32 to = group + FIRST_RAW_ATOM * ATOM_BYTES + (pass * 32 + lane) * 16;
#pragma unroll
    for (int line = 0; line < ceil_div(RECORD_BYTES + LINE_BYTES - 16, LINE_BYTES); ++line) {
      const int left = RECORD_BYTES - line * LINE_BYTES;
      if ((line > 0 || first >= 0) && (left >= LINE_BYTES || first < left))
        copy::async(to + line * ATOM_BYTES, from + line * LINE_BYTES, record);
    }
  }
  if (SCALES_APART && lane < 8)
    copy::async_cached<SCALE_SECTION_BYTES>(group + in_panel(lane, 0), address.record + address.scales_offset,
                                            address.record);
}

INLINE uint4 scaled(uint4 pairs, float factor) {
  const auto times = [factors = codec::pack_bf16(factor, factor)](u32 pair) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
  };
  return {times(pairs.x), times(pairs.y), times(pairs.z), times(pairs.w)};
}

// Eight e4m3 bytes, the first pair of words or else the second, as bf16 that are 2^120 times too small.
INLINE uint4 moved_bits(uint2 first, uint2 second, bool takes_second) {
  const auto pair = [takes_second](u32 low, u32 high, u32 selector) {
    return codec::e4m3_bits_as_bf16(low, high, selector + takes_second * codec::SECOND_WORD);
  };
  constexpr u32 EARLY = codec::select_bytes(0, 1), LATE = codec::select_bytes(2, 3);
  return {pair(first.x, second.x, EARLY), pair(first.x, second.x, LATE), pair(first.y, second.y, EARLY),
          pair(first.y, second.y, LATE)};
}

// Widens the keys of one pass. A lane takes 16 dimensions of each segment of 128.
INLINE void widen_pass(u32 stage, int warp, int pass, u32 lane, u32 shift) {
  constexpr float LACKING = 0x1p120f;  // from the moved bits; it is folded into all but the scales that would overflow
  const u32 key = row_of_pass(pass, lane), chunk = lane % 8;
  const bool odd_atom = chunk >= 4;  // such a lane writes its second chunk first, which avoids bank conflicts
  const u32 group = stage + warp * GROUP_BYTES;
  const u32 to = group + odd_atom * ATOM_BYTES + in_panel(key, chunk % 4 * 2 + odd_atom);
  const auto load_raw = [&](int line, u32 byte) {
    byte += shift;
    return memory::load_shared(group + (FIRST_RAW_ATOM + line) * ATOM_BYTES + key * LINE_BYTES + byte +
                               byte / LINE_BYTES * (ATOM_BYTES - LINE_BYTES));
  };
  const uint4 scales = SCALES_APART ? memory::load_shared(group + in_panel(key, 0)) : load_raw(FP8_DIM / LINE_BYTES, 0);
  const u32 scale_words[SEGMENTS] = {scales.x, scales.y, scales.z, scales.w};
  const u64 scale_bytes = (scales.x | u64{scales.y} << 32) >> odd_atom * 8;
  uint4 raw[SEGMENTS];
  raw[0] = load_raw(0, chunk * 16);
  uint4 tail;  // of the 64 dimensions in bf16, which only move
  if (PLAIN_VALUES || ROPE) tail = load_raw(PLAIN_OFFSET / LINE_BYTES, PLAIN_OFFSET % LINE_BYTES + chunk * 16);
  raw[1] = load_raw(1, chunk * 16);
  __syncwarp();
  const u32 tail_atom = PLAIN_VALUES ? group + GROUP_BYTES - ATOM_BYTES : stage + PANEL_OFFSET + warp * ATOM_BYTES;
  if (PLAIN_VALUES || ROPE) memory::store_shared(tail_atom + in_panel(key, chunk), tail);
  u32 lacking_chunks = 0;
#pragma unroll
  for (int segment = 0; segment < SEGMENTS; ++segment) {
    if (segment + 2 < SEGMENTS) raw[segment + 2] = load_raw(segment + 2, chunk * 16);
    if (segment == 2) __syncwarp();  // from here on, writes land on the last two segments' bytes
    if (PLAIN_VALUES && segment == SEGMENTS - 1 && odd_atom) break;
    float factor = SCALE_ELEMENT == codec::UE8M0 ? codec::ue8m0_to_float(scale_bytes >> segment * 16 & 0xff)
                                                 : __uint_as_float(scale_words[segment]);
    if (fabsf(factor) > 128.0f) lacking_chunks |= 3 << 2 * segment;
    else factor *= LACKING;
    const uint2 low = {raw[segment].x, raw[segment].y}, high = {raw[segment].z, raw[segment].w};
    memory::store_shared(to + segment * 2 * ATOM_BYTES, scaled(moved_bits(low, high, odd_atom), factor));
    memory::store_shared((to ^ 16) + segment * 2 * ATOM_BYTES, scaled(moved_bits(high, low, odd_atom), factor));
  }
  for (; lacking_chunks; lacking_chunks &= lacking_chunks - 1) {
    const u32 index = __ffs(lacking_chunks) - 1, at = (to ^ index % 2 * 16) + index / 2 * 2 * ATOM_BYTES;
    memory::store_shared(at, scaled(memory::load_shared(at), LACKING));
  }
}

// Widens a group whose copies have landed.
INLINE void widen_keys(u32 stage, int warp, u32 shifts) {
  __syncwarp();
#pragma unroll(BALANCED ? 1 : 2)  // interleaved, the two passes spill in that variant
  for (int pass = 0; pass < 2; ++pass)
    widen_pass(stage, warp, pass, registers::fresh_lane_index(), shifts >> 8 * pass & 0xff);
}
