// How a value warp fills its group of a stage: with queries, with 16-bit keys, or with quantised keys that it widens.
#pragma once
#include "sm90/attention/many_heads/shared.cuh"
#include "sm90/attention/widening.cuh"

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

// Where in their first lines a lane's two records begin, a byte each. The lowest bit is spare, and marks FP4.
INLINE u32 shifts_of(const Records& records, bool is_fp4) {
  return shift_of(records.of_pass[0]) | shift_of(records.of_pass[1]) << 8 | is_fp4;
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
      const int left = record_bytes(address.is_fp4) - line * LINE_BYTES;
      if ((line > 0 || first >= 0) && (left >= LINE_BYTES || first < left))
        copy::async(to + line * ATOM_BYTES, from + line * LINE_BYTES, record);
    }
  }
  if (SCALES_APART && lane < 8)
    copy::async_cached<SCALE_SECTION_BYTES>(group + in_panel(lane, 0), address.record + address.scales_offset,
                                            address.record);
}

// A key's record as it was copied.
struct RawRecord {
  u32 group, key, shift;

  // The address of the byte that lies so many lines and bytes into it.
  INLINE u32 at(int line, u32 byte) const {
    byte += shift;
    return group + (FIRST_RAW_ATOM + line) * ATOM_BYTES + key * LINE_BYTES + byte +
           byte / LINE_BYTES * (ATOM_BYTES - LINE_BYTES);
  }
};

// Where a lane writes: two chunks for each segment.
INLINE u32 first_widened_chunk(u32 group, u32 key, u32 chunk, bool odd_atom) {
  return group + odd_atom * ATOM_BYTES + in_panel(key, chunk % 4 * 2 + odd_atom);
}
INLINE u32 widened_chunk(u32 first, u32 index) { return (first ^ index % 2 * 16) + index / 2 * 2 * ATOM_BYTES; }

// Widens the keys of one pass. A lane takes 16 dimensions of each segment of 128.
INLINE void widen_pass(u32 stage, int warp, int pass, u32 lane, u32 shift) {
  constexpr float LACKING = 0x1p120f;  // from the moved bits; it is folded into all but the scales that would overflow
  const u32 key = row_of_pass(pass, lane), chunk = lane % 8;
  const bool odd_atom = chunk >= 4;  // such a lane writes its second chunk first, which avoids bank conflicts
  const u32 group = stage + warp * GROUP_BYTES;
  const u32 to = first_widened_chunk(group, key, chunk, odd_atom);
  const auto load_raw = [&](int line, u32 byte) {
    return memory::load_shared(RawRecord{group, key, shift}.at(line, byte));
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
    const u32 exponent = MICROSCALED ? scale_words[segment] >> chunk / 2 * 8 : scale_bytes >> segment * 16;
    float factor =
        SCALE_ELEMENT == codec::UE8M0 ? codec::ue8m0_to_float(exponent & 0xff) : __uint_as_float(scale_words[segment]);
    if (fabsf(factor) > 128.0f) lacking_chunks |= 3 << 2 * segment;
    else factor *= LACKING;
    const uint2 low = {raw[segment].x, raw[segment].y}, high = {raw[segment].z, raw[segment].w};
    memory::store_shared(to + segment * 2 * ATOM_BYTES, scaled(moved_bits(low, high, odd_atom), factor));
    memory::store_shared((to ^ 16) + segment * 2 * ATOM_BYTES, scaled(moved_bits(high, low, odd_atom), factor));
  }
  make_up_for(LACKING, lacking_chunks, [to](u32 index) { return widened_chunk(to, index); });
}

// The same for FP4 records, all of which a lane's registers have room for.
INLINE void widen_fp4_pass(u32 stage, int warp, int pass, u32 lane, u32 shift) {
  const u32 key = row_of_pass(pass, lane), chunk = lane % 8, group = stage + warp * GROUP_BYTES;
  const auto raw = [&](u32 byte) {
    return static_cast<const u8*>(__cvta_shared_to_generic(RawRecord{group, key, shift}.at(0, byte)));
  };
  Run<true> runs[SEGMENTS];
#pragma unroll
  for (int segment = 0; segment < SEGMENTS; ++segment)
    runs[segment].read(raw(Run<true>::codes_byte(segment * 8 + chunk)),
                       raw(Run<true>::scale_byte(segment * 8 + chunk)));
  __syncwarp();
  const bool odd_atom = chunk >= 4;
  const u32 to = first_widened_chunk(group, key, chunk, odd_atom);
  u32 lacking_chunks = 0;
#pragma unroll
  for (int segment = 0; segment < SEGMENTS; ++segment)
    if (runs[segment].write(widened_chunk(to, 2 * segment), odd_atom)) lacking_chunks |= 3 << 2 * segment;
  make_up_for(Run<true>::lacking(), lacking_chunks, [to](u32 index) { return widened_chunk(to, index); });
}

// Widens a group whose copies have landed.
INLINE void widen_keys(u32 stage, int warp, u32 shifts) {
  __syncwarp();
  if (MICROSCALED && __any_sync(FULL_WARP, shifts & 1)) {
#pragma unroll(BALANCED ? 1 : 2)
    for (int pass = 0; pass < 2; ++pass)
      widen_fp4_pass(stage, warp, pass, registers::fresh_lane_index(), shifts >> 8 * pass & 0xf0);
    return;
  }
#pragma unroll(BALANCED ? 1 : 2)  // interleaved, the two passes spill in that variant
  for (int pass = 0; pass < 2; ++pass)
    widen_pass(stage, warp, pass, registers::fresh_lane_index(), shifts >> 8 * pass & 0xff);
}
