// A group of one row of 32 heads would leave half of a pass empty. Beside the widening of FP4 keys there is no time for
// that, so it gets a pass of 32 columns, in which a lane has 8 heads. `weigh` sums such keys' heads in the same order.
//
// A kernel takes both of `copy_group` and `score_group`, or neither.
#pragma once
#include "sm90/logits/score.cuh"

INLINE bool is_single_row(int rows) { return SUMS_BY_EIGHTS && rows == 1; }

INLINE void score_single_row(const Params& params, const WarpTile& tile, const KeyFragments& keys,
                             const u8 (&row)[PASS_BYTES], const LaneRecord (&records)[4 * PASSES]) {
  const u64 queries = wgmma::descriptor(shared_address(row), 0, 8 * ROW_BYTES, wgmma::Swizzle::bytes128);
  const u32 low = queries, high = queries >> 32;
  float dots[2][16];
  wgmma::fence();
#pragma unroll
  for (int half = 0; half < 2; ++half) wgmma::m64n32k32_e4m3<false>(dots[half], keys.halves[half], low, high);
#pragma unroll
  for (int i = 2; i < 2 * STEPS; ++i)
    wgmma::m64n32k32_e4m3<true>(dots[i % 2], keys.halves[i % 2] + i / 2 * 4, low + i / 2 * 2, high);
  wgmma::commit();

  const int lane = lane_index(), part = lane % 4, key = lane / 4 + 8 * part, position = tile.position + key;
  const u32 record = shared_address(&records[part / 2].weights[part % 2 * 8]);
  const uint4 words[] = {memory::load_shared(record), memory::load_shared(record + 16)};
  float weights[8], sums[4];
  memcpy(weights, words, sizeof(weights));
  const bool is_wanted = position < records[0].length;
  wgmma::wait<0>();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    registers::fence(dots[half]);
    weigh_in_order<8>(sums + 2 * half, dots[half], weights);
  }
  sum_lanes<4>(sums);
  const u64 out = reinterpret_cast<u64>(params.out) + (tile.row - params.first_row) * params.out_stride;
  const u32 cell = tile.seen >> key & 1 ? rounded(sums[0] * keys.quad_scale) : MINUS_INFINITY;
  store_cell(out + static_cast<u64>(position) * OUT_BYTES, cell, is_wanted);
}

INLINE void copy_group(const Params& params, int first_row, int rows, u8 (&queries)[PASSES][PASS_BYTES],
                       LaneRecord (&records)[4 * PASSES]) {
  if (!is_single_row(rows)) return copy_queries(params, first_row, rows, queries, records);
  if (warp_index() < 4) copy_permuted_heads<8>(params, first_row, 1, queries[0]);
  copy_weights(params, first_row, 1, records);
}

INLINE void score_group(const Params& params, const WarpTile& tile, const KeyFragments& keys,
                        const u8 (&group)[PASSES][PASS_BYTES], const LaneRecord (&records)[4 * PASSES]) {
  if (is_single_row(tile.rows)) score_single_row(params, tile, keys, group[0], records);
  else score_tile(params, tile, keys, group, records);
}
