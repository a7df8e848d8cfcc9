// Scores a warp's 32 keys against a group of rows, into shared memory. The arithmetic is score.cuh's, in the same
// order, so every logit has the same bits.
#pragma once
#include "sm90/logits/score.cuh"

constexpr int SHEET_ROWS = PASSES * PASS_ROWS;
constexpr int SHEET_ROW_BYTES = WARP_KEYS * sizeof(float);

struct alignas(SHEET_ROW_BYTES) Sheet {
  uint4 exchange[4][8];  // each lane's four sums; it also takes the logits of the pass before the first
  float logits[SHEET_ROWS][WARP_KEYS];
};

// One store and one ldmatrix transpose the sums within each quad, where shuffles would take ten instructions. Lane c
// of quad g then has key g + 8 c's sums from the whole quad.
INLINE int own_key() { return lane_index() / 4 + lane_index() % 4 * 8; }

// Neither the stores nor ldmatrix meet a bank conflict.
INLINE u32 exchange_cell(const Sheet& sheet, int quad, int member) {
  return shared_address(&sheet.exchange[member][(quad + 2 * member) % 8]);
}

INLINE void read_keys_and_own_scale(KeyFragments& keys, const Stage& stage) {
  read_keys(keys, stage);
  if constexpr (!FP4_KEYS) keys.quad_scale = stage.scales[own_key()];
}

// Writes the own key's logits for the rows of one pass.
INLINE void write_logits(u32 cell, const u32 (&sums)[4], float scale) {
#pragma unroll
  for (int row = 0; row < PASS_ROWS; ++row) {
    const auto part = [&](int i) { return __uint_as_float(sums[row * ROW_LANES + i]); };
    float sum = part(0);
    if constexpr (ROW_LANES > 1) sum += part(1);
    if constexpr (ROW_LANES > 2) sum += part(2) + part(3);
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(cell + row * SHEET_ROW_BYTES), "f"(sum * scale) : "memory");
  }
  __syncwarp();
}

// Each pass finishes the one before while it waits for the tensor cores.
template <bool BY_GROUPS>
INLINE void fill_sheet_by(Sheet& sheet, const WarpTile& tile, const KeyFragments& keys, const void* group,
                          const LaneRecord* records) {
  const int lane = lane_index();
  const u32 factors = BY_GROUPS ? step_factors(keys.group_scales) : 0;
  // A key that is not seen scores NaN, which no gate passes and no row picks.
  const float scale = tile.seen >> own_key() & 1 ? key_scale<BY_GROUPS>(keys.quad_scale) : not_a_number();
  u32 sent = exchange_cell(sheet, lane / 4, lane % 4), received = exchange_cell(sheet, lane % 8, lane / 8);
  u32 cell = shared_address(&sheet.logits[0][own_key()]) - PASS_ROWS * SHEET_ROW_BYTES;
  u32 queries = wgmma::descriptor(shared_address(group), 0, 0, wgmma::Swizzle::bytes128);
  u32 record = shared_address(&records[lane % 4]), earlier[4];
  const u32 end = queries + warp::uniform(ceil_div<u32>(tile.rows, PASS_ROWS)) * (PASS_BYTES / 16);
#pragma unroll 1
  do {
    // Otherwise the compiler recomputes these inside the loop, where every instruction costs a cycle.
    registers::pin(queries), registers::pin(record), registers::pin(cell);
    registers::pin(sent), registers::pin(received);
    float weights[16], sums[4];
    int unused_length;
    matrix::load(earlier, received);
    __syncwarp();  // the first pass writes over what was just read
    if constexpr (!BY_GROUPS) read_record(record, weights, unused_length);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float dots[32];
      if constexpr (!BY_GROUPS) start_multiplying(dots, keys, half, queries);
      if (half == 0) write_logits(cell, earlier, scale);
      if constexpr (BY_GROUPS) {
        multiply_by_groups(dots, keys, half, queries, factors);
        read_record(record, weights, unused_length);
      } else {
        wgmma::wait<0>();
      }
      weigh(sums + 2 * half, dots, weights);
    }
    memory::store_shared(
        sent, {__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]), __float_as_uint(sums[3])});
    __syncwarp();
    cell += PASS_ROWS * SHEET_ROW_BYTES;
    record += 4 * sizeof(LaneRecord);
  } while ((queries += PASS_BYTES / 16) != end);
  matrix::load(earlier, received);
  write_logits(cell, earlier, scale);
}

// A whole warpgroup calls it.
INLINE void fill_sheet(Sheet& sheet, const WarpTile& tile, const KeyFragments& keys, const void* group,
                       const LaneRecord* records) {
  if constexpr (SCALE_ELEMENT == codec::UE8M0) {
    if (UNLIKELY(has_mixed_scales(tile, keys))) return fill_sheet_by<true>(sheet, tile, keys, group, records);
  }
  fill_sheet_by<false>(sheet, tile, keys, group, records);
}
