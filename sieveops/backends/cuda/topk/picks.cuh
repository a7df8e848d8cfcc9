// Writes the scores that pass a cutoff, in the order in which their source holds them.
//
// An ordered source has `size`, `score(index)` and `position(index)`, and `BATCH`, how many loads to keep in flight.
#pragma once
#include "topk/cutoff.cuh"

// One row of the results.
struct Picks {
  int* positions;
  float* scores;  // or null
  u32 k;

  INLINE void write(u32 slot, int position, float score) const {
    positions[slot] = position;
    if (scores) scores[slot] = score;
  }

  INLINE void pad_from(u32 first) const {
#pragma unroll 1
    for (u32 slot = first + threadIdx.x; slot < k; slot += THREADS) write(slot, -1, -infinity());
  }
};

// Visits indices `first + offset`, then every `STEP`-th, while `first` is below `end`; past it the score is NaN.
template <int STEP, class Source, class Visit>
INLINE void sweep(const Source& source, u32 first, u32 offset, u32 end, Visit visit) {
#pragma unroll 1
  for (; first < end; first += Source::BATCH * STEP) {
    float scores[Source::BATCH];
#pragma unroll
    for (int i = 0; i < Source::BATCH; ++i) {
      const u32 index = first + offset + i * STEP;
      scores[i] = index < end ? source.score(index) : not_a_number();
    }
#pragma unroll
    for (int i = 0; i < Source::BATCH; ++i) visit(scores[i], first + offset + i * STEP);
  }
}

template <class Source, class Visit>
INLINE void for_each_score(const Source& source, Visit visit) {
  sweep<THREADS>(source, threadIdx.x, 0, source.size, [&](float score, u32) {
    if (score > -infinity()) visit(score);
  });
}

// Each warp takes one run of the source.
template <class Source, class Visit>
INLINE void sweep_own_run(const Source& source, Visit visit) {
  const u32 run = ceil_div<u32>(source.size, THREADS) * 32, first = warp_index() * run;
  sweep<32>(source, first, lane_index(), min(first + run, source.size), visit);
}

// Counts the scores above the cutoff (x) and equal to it (y).
template <class Source>
INLINE WarpSums count_picks(uint2 (&slots)[WARPS], const Source& source, const Cutoff& cutoff) {
  u32 above = 0, ties = 0;
  sweep_own_run(source, [&](float score, u32) {
    above += score > cutoff.score;
    ties += score == cutoff.score;
  });
  return block::sum_over_warps(slots, {warp::sum(above), warp::sum(ties)});
}

// Calls `write(slot, index, score)` for each pick.
template <class Source, class Write>
INLINE void place_picks(const Source& source, const Cutoff& cutoff, const WarpSums& counts, Write write) {
  const u32 earlier_ties = min(counts.before.y, cutoff.ties), lower_lanes = (1u << lane_index()) - 1;
  u32 slot = cutoff.earlier_picks + counts.before.x + earlier_ties;
  int ties_left = cutoff.ties - earlier_ties;
  sweep_own_run(source, [&](float score, u32 index) {
    const u32 tied = __ballot_sync(FULL_WARP, score == cutoff.score);
    const bool is_picked = score > cutoff.score || (score == cutoff.score && __popc(tied & lower_lanes) < ties_left);
    const u32 picked = __ballot_sync(FULL_WARP, is_picked);
    if (is_picked) write(slot + __popc(picked & lower_lanes), index, score);
    slot += __popc(picked);
    ties_left -= __popc(tied);
  });
}

// Returns this block's counts.
template <class Source>
INLINE uint2 write_passing(uint2 (&slots)[WARPS], const Source& source, const Cutoff& cutoff, const Picks& picks) {
  const WarpSums counts = count_picks(slots, source, cutoff);
  place_picks(source, cutoff, counts,
              [&](u32 slot, u32 index, float score) { picks.write(slot, source.position(index), score); });
  return counts.total;
}
