// The best k of each row's candidates, which come in any order, in ascending position order.
//
// A block takes a row. It finds the cutoff on the scores and, if that splits a tie, a second one on the tied
// positions. The picks are then marked in a bitmap of positions, where a pick's rank is the count of bits before it.
// A handful of passes over candidates that stay in L1 bound it.
#include "topk/picks.cuh"

struct Params {
  const int* positions;
  const float* scores;
  int* out;
  float* out_scores;
  i64 part_stride, row_stride, score_part_stride, score_row_stride, out_stride, out_scores_stride;
  int parts, width, k;
};

constexpr u32 CELL = 128;  // positions under one running count
constexpr u32 CELLS = 2 * THREADS;

struct Storage {
  CutoffStorage cutoff;
  uint4 marks[CELLS];
  u16 marks_before[CELLS];  // within the warp
  u32 marks_before_warp[WARPS];
  uint2 warp_marks[WARPS];
};

struct Candidates {
  static constexpr int BATCH = 4;
  const Params& params;

  // Calls `visit(score, position)`. A warp takes runs of 128 candidates from one part.
  template <class Visit>
  INLINE void for_each_pair(Visit visit) const {
    const u32 runs = ceil_div<u32>(params.width, 32 * BATCH);
    const int* row_positions = params.positions + blockIdx.x * params.row_stride;
    const float* row_scores = params.scores + blockIdx.x * params.score_row_stride;
#pragma unroll 1
    for (u32 task = warp_index(); task < runs * params.parts; task += WARPS) {
      const u32 part = task / runs, first = task % runs * (32 * BATCH) + lane_index();
      int positions[BATCH];
      float scores[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 column = first + 32 * i;
        positions[i] = column < params.width ? row_positions[part * params.part_stride + column] : -1;
        scores[i] = column < params.width ? row_scores[part * params.score_part_stride + column] : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (positions[i] >= 0 && scores[i] > -infinity()) visit(scores[i], positions[i]);
      }
    }
  }

  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for_each_pair([&](float score, int) { visit(score); });
  }
};

// A score for each position, the highest for the lowest.
INLINE float precedence(int position) { return score_of((1 << 30) - position); }

struct TiedPositions {
  const Candidates& candidates;
  float tied_score;

  template <class Visit>
  INLINE void for_each(Visit visit) const {
    candidates.for_each_pair([&](float score, int position) {
      if (score == tied_score) visit(precedence(position));
    });
  }
};

template <class Source, class Bins>
INLINE Cutoff cutoff_of(CutoffStorage& storage, const Source& source, Bins bins, u32 k) {
  const Team alone = {0, 1, 0};
  return find_cutoff(storage, alone, source, bins, find_crossing(storage, alone, source, bins, k), k);
}

// Fills the running counts and returns the total.
INLINE u32 count_marks(Storage& storage) {
  const auto count = [](uint4 cell) { return __popc(cell.x) + __popc(cell.y) + __popc(cell.z) + __popc(cell.w); };
  const u32 cell = 2 * threadIdx.x, first = count(storage.marks[cell]), both = first + count(storage.marks[cell + 1]);
  const u32 through = warp_scan(both);
  storage.marks_before[cell] = through - both;
  storage.marks_before[cell + 1] = through - both + first;
  const WarpSums sums = sum_over_warps(storage.warp_marks, {through, 0});
  if (lane_index() == 0) storage.marks_before_warp[threadIdx.x / 32] = sums.before.x;
  __syncthreads();
  return sums.total.x;
}

INLINE u32 marks_before(const Storage& storage, u32 offset) {
  const u32 cell = offset / CELL;
  const uint4 marks = storage.marks[cell];
  u32 count = storage.marks_before_warp[cell / 64] + storage.marks_before[cell];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    count += __popc((&marks.x)[i] & ~__funnelshift_lc(0, ~0u, max(static_cast<int>(offset % CELL) - 32 * i, 0)));
  }
  return count;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) merge_topk(const __grid_constant__ Params params) {
  __shared__ Storage storage;
  storage.cutoff.prepare();
  wait_for_inputs();
  allow_next_kernel();

  const Candidates candidates = {params};
  Team alone = {0, 1, 0};
  float low = infinity(), high = -infinity();
  candidates.for_each([&](float score) {
    low = fminf(low, score);
    high = fmaxf(high, score);
  });
  const KeyRange range = join_ranges(storage.cutoff, alone, {key_of(low), key_of(high)});
  const Cutoff cutoff = cutoff_of(storage.cutoff, candidates, ScoreBins(range), params.k);
  float last_tie = -infinity();
  if (cutoff.splits_ties) {
    __syncthreads();
    const KeyBins bins({key_of(precedence(0x7fffffff)), key_of(precedence(0))});
    last_tie = cutoff_of(storage.cutoff, TiedPositions{candidates, cutoff.score}, bins, cutoff.ties).score;
  }
  const auto for_each_pick = [&](auto visit) {
    candidates.for_each_pair([&](float score, int position) {
      if (score > cutoff.score || (score == cutoff.score && precedence(position) >= last_tie)) visit(score, position);
    });
  };

  // The bitmap covers a span of positions, which moves on to the lowest pick beyond it.
  const Picks picks = {params.out + blockIdx.x * params.out_stride,
                       params.out_scores + blockIdx.x * params.out_scores_stride, static_cast<u32>(params.k)};
  u32 written = 0;
  for (int first = 0;;) {
    storage.marks[threadIdx.x] = storage.marks[threadIdx.x + THREADS] = {};
    __syncthreads();
    KeyRange beyond = {0x7fffffff, -1};
    for_each_pick([&](float, int position) {
      const u32 offset = position - first;
      if (offset < CELLS * CELL) {
        atomicOr(reinterpret_cast<u32*>(storage.marks) + offset / 32, 1u << offset % 32);
      } else if (position > first) {
        beyond = {min(beyond.low, position), position};
      }
    });
    beyond = join_ranges(storage.cutoff, alone, beyond);
    const u32 marked = count_marks(storage);
    for_each_pick([&](float score, int position) {
      const u32 offset = position - first;
      if (offset >= CELLS * CELL) return;
      const u32 slot = written + marks_before(storage, offset);
      if (slot < picks.k) picks.write(slot, position, score);
    });
    written += marked;
    if (beyond.high < 0) break;
    first = beyond.low;
    __syncthreads();
  }
  picks.pad_from(written);
}
