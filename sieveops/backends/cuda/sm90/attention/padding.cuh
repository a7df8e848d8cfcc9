// Finds where a row's trailing padding begins, so that it costs no tiles.
#pragma once
#include "sm90/attention/problem.cuh"

// The position in a row's last column, which is read beside its length, as most rows are full. 0 if a block has
// too few columns for trimming to pay.
template <int FEWEST_COLUMNS>
INLINE u32 last_position(const Params& params, const KeySource& source, const int* indices) {
  const int width = source.width;
  return indices && width >= FEWEST_COLUMNS * params.splits ? indices[width - 1] : 0;
}

// `columns` less the padding. A row that `counts` has shortened is taken at its word. A whole warpgroup calls it.
INLINE u32 trim_padding(const KeySource& source, const int* indices, u32 columns, int length, u32 last_position,
                        uint4& slots, int barrier) {
  constexpr int BATCH = 16;
  if (!UNLIKELY(last_position >= length && columns == source.width)) return columns;
  const u32 thread = registers::fresh_thread_index() % 128;
  u32 used = 0;
#pragma unroll 1
  for (u32 end = columns; end > 0 && !used; end -= min(end, 128 * BATCH)) {
    used = __reduce_max_sync(FULL_WARP, last_used_column<128, BATCH>(indices, end, thread, length));
    block::sync(barrier, 128);
    if (thread % 32 == 0) (&slots.x)[thread / 32] = used;
    block::sync(barrier, 128);
    used = max(max(slots.x, slots.y), max(slots.z, slots.w));
  }
  return used;
}
