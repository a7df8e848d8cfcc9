// Rows that leave nothing to choose. `topk` still passes over NaN and -inf; `indexer_topk` takes all that a row sees.
#pragma once
#include "topk/plan.cuh"

#if FROM_BATCH
// An ordered source that scores 0 for the positions that a row sees.
struct SeenPositions {
  static constexpr int BATCH = 1;
  const BatchView& batch;
  RowView row;
  u32 size;

  INLINE float score(u32 index) const { return locate(batch, row, index).page >= 0 ? 0.0f : -infinity(); }

  // Whether it sees all. That goes by pages, or when packed by the two ends.
  INLINE bool is_whole() const {
    bool sees = true;
#pragma unroll 1
    for (u64 page = threadIdx.x; size > 0 && page * batch.page_size < size + batch.page_size; page += THREADS) {
      sees &= score(min(page * batch.page_size, size - 1ull)) == 0.0f;
    }
    return __syncthreads_and(sees);
  }
};

// If the row sees k positions or fewer, the team's first block writes them all.
INLINE bool write_if_short(const Params& params, Storage& storage) {
  const RowView view = view_row(params.batch, params.first_row + row_index(params));
  const SeenPositions seen = {params.batch, view, static_cast<u32>(view.length)};
  const Picks picks = row_picks(params);
  const auto write = [&](u32 slot, u32 position, float) {
    picks.write(slot, position, picks.scores ? widen(row_scores(params)[position]) : 0.0f);
  };
  if (seen.size <= picks.k && seen.is_whole()) {
#pragma unroll 1
    for (u32 position = threadIdx.x; position < seen.size; position += THREADS) write(position, position, 0.0f);
    picks.pad_from(seen.size);
    return true;
  }
  const Cutoff all = {-infinity()};
  const WarpSums counts = count_picks(storage.warp_seen, seen, all);
  if (counts.total.x > picks.k) return false;
  if (cluster::rank() == 0) {
    place_picks(seen, all, counts, write);
    picks.pad_from(counts.total.x);
  }
  return true;
}

INLINE void write_short_row(const Params& params, Storage& storage, const Window&) { write_if_short(params, storage); }
#else
INLINE bool write_if_short(const Params&, Storage&) { return false; }

INLINE void write_short_row(const Params& params, Storage& storage, const Window& row) {
  const Picks picks = row_picks(params);
  picks.pad_from(write_passing(storage.warp_seen, WindowScores(row), {-infinity()}, picks).x);
}
#endif
