// Picks for the rows whose shortlists overflowed or came up short. It makes no guess, so it cannot fail.
//
// A block takes a row. It scores a stretch of keys into the row's slot, keeps the best k of those and of its picks so
// far, and goes on to the next stretch. Steps are parted by `__syncthreads`, and each warp stages its own keys.
#include "include/cluster.cuh"  // for top-k's headers, outside their namespace
#include "sm90/logits/scattered_keys.cuh"
#include "sm90/logits/score.cuh"
#include "sm90/shortlist/lists.cuh"

// Top-k's headers and the logits' have some names in common.
namespace topk {
#include "topk/picks.cuh"
}

struct RescoreParams {
  Params scoring;  // `out` has the slots
  Shortlists lists;
  int* out;  // at the run's first row, as are the scores
  float* out_scores;
  i64 out_stride, out_scores_stride;
};

struct Best {
  float scores[MOST_K];
  int positions[MOST_K];
};

struct Shared {
  alignas(1024) u8 q[PASSES][PASS_BYTES];
  Stage stages[WARPS];
  LaneRecord records[4 * PASSES];
  topk::CutoffStorage cutoff;
  uint2 warp_picks[WARPS];
  Best best[2];  // taking turns
};

// An ordered source: the picks so far, and then a stretch.
struct Contenders {
  static constexpr int BATCH = 8;
  const Best& best;
  const float* stretch;
  u32 picks, size, first_position;

  INLINE float score(u32 index) const { return *(index < picks ? best.scores + index : stretch + (index - picks)); }
  INLINE int position(u32 index) const {
    return index < picks ? best.positions[index] : first_position + index - picks;
  }
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    topk::for_each_score(*this, visit);
  }
};

// The same for a row that sees k positions or fewer, and gets them all whatever they score.
struct SeenContenders : Contenders {
  const BatchView& batch;
  const RowView& row;

  INLINE float score(u32 index) const { return locate(batch, row, position(index)).page >= 0 ? 0 : -infinity(); }
};

INLINE bool sees_more_than(const BatchView& batch, const RowView& row, u32 k) {
  u32 seen = 0;
#pragma unroll 1
  for (u32 first = 0; first < row.length && seen <= k; first += THREADS)
    seen += __syncthreads_count(locate(batch, row, first + threadIdx.x).page >= 0);
  return seen > k;
}

INLINE void score_stretch(const RescoreParams& params, Shared& shared, int row_number, const RowView& row, u32 first,
                          u32 count, float* slot) {
  const Params& scoring = params.scoring;
  const int warp = warp_index();
  const u32 kept_from = params.lists.kept_from(row_number, row.length);
  const auto find = [&](u32 done) {
    return done < count ? look_up(scoring.batch, row, first + done + threadIdx.x) : Location{-1, 0};
  };
  WarpTile tile = {row_number, 1, warp * WARP_KEYS, copy_scattered_keys(scoring, find(0), shared.stages[warp])};
  Location next = find(THREADS);
#pragma unroll 1
  for (u32 done = 0; done < count; done += THREADS) {
    copy::wait<0>();
    __syncwarp();
    KeyFragments keys;
    read_keys(keys, shared.stages[warp]);
    __syncwarp();
    const u32 seen_next = copy_scattered_keys(scoring, next, shared.stages[warp]);
    next = find(done + 2 * THREADS);
    score_tile(scoring, tile, keys, shared.q, shared.records);
    __syncwarp();
    const u32 position = first + done + threadIdx.x;
    const bool is_kept = position < params.lists.keep_first || position >= kept_from;
    if (is_kept && tile.seen >> lane_index() & 1) slot[done + threadIdx.x] = infinity();
    tile.position += THREADS, tile.seen = seen_next;
  }
  __syncthreads();
}

// Writes those of `all` whose score in `ranked` passes the cutoff, and returns their number.
template <class Source>
INLINE u32 keep_passing(Shared& shared, const Source& ranked, const Contenders& all, topk::Cutoff cutoff, Best& kept) {
  const topk::WarpSums counts = topk::count_picks(shared.warp_picks, ranked, cutoff);
  topk::place_picks(ranked, cutoff, counts, [&](u32 slot, u32 index, float) {
    kept.scores[slot] = all.score(index), kept.positions[slot] = all.position(index);
  });
  __syncthreads();
  return counts.total.x + min(counts.total.y, cutoff.ties);
}

INLINE topk::Cutoff cutoff_among(Shared& shared, const Contenders& all, u32 k) {
  const topk::Team team = {0, 1, warp_index(), 0};
  const topk::KeyBins bins({-topk::INFINITE_KEY, topk::INFINITE_KEY});
  return topk::find_cutoff(shared.cutoff, team, all, bins, topk::find_crossing(shared.cutoff, team, all, bins, k), k);
}

INLINE void rescore_row(const RescoreParams& params, Shared& shared, int index) {
  const Params& scoring = params.scoring;
  const u32 k = params.lists.k, row_number = scoring.first_row + index;
  RowView row = view_row(scoring.batch, row_number);
  row.length = warp::uniform(row.length);
  copy_queries(scoring, row_number, 1, shared.q, shared.records);
  note_lengths(scoring.batch, row.request, row_number, 1, shared.records);
  sync_copies();
  const bool has_choice = sees_more_than(scoring.batch, row, k);
  float* const slot = static_cast<float*>(scoring.out) + static_cast<i64>(index) * params.lists.width;
  const u32 stretch = params.lists.width / THREADS * THREADS;
  u32 picks = 0, side = 0;
#pragma unroll 1
  for (u32 first = 0; first < row.length; first += stretch, side ^= 1) {
    const u32 count = min(row.length - first, stretch);
    score_stretch(params, shared, row_number, row, first, count, slot);
    const Contenders all = {shared.best[side], slot, picks, picks + count, first};
    Best& kept = shared.best[side ^ 1];
    picks = has_choice ? keep_passing(shared, all, all, cutoff_among(shared, all, k), kept)
                       : keep_passing(shared, SeenContenders{all, scoring.batch, row}, all, {-infinity()}, kept);
  }
  float* const scores = params.out_scores ? params.out_scores + index * params.out_scores_stride : nullptr;
  const topk::Picks out = {params.out + index * params.out_stride, scores, k};
#pragma unroll 1
  for (u32 pick = threadIdx.x; pick < picks; pick += THREADS)
    out.write(pick, shared.best[side].positions[pick], shared.best[side].scores[pick]);
  out.pad_from(picks);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    rescore_rows(const __grid_constant__ RescoreParams params) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher allots less than Shared");
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  shared.cutoff.prepare();
  wait_for_inputs();
  allow_next_kernel();
  const auto failed = [&](int i) { return warp::uniform(memory::load_relaxed(params.lists.failed + i)); };
  const int count = failed(0);
#pragma unroll 1
  for (int i = blockIdx.x; i < count; i += gridDim.x) rescore_row(params, shared, failed(1 + i));
}
