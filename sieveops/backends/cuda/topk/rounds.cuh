// The path for any row, which takes over when the one-pass histogram fails: after a wrong guess, or with many scores
// alike.
//
// It lists the scores from a floor up and finds the cutoff among them in as many rounds as that takes. A floor that
// proves too high, or so low that the list overflows, is moved once. After that the rounds run on the row itself.
#pragma once
#include "topk/short_rows.cuh"

// How far the usual path got: the size of the list that it made, or one of these.
constexpr u32 NOT_LISTED = ~0u, NOT_SAMPLED = ~1u, DONE = ~2u;

constexpr float WIDE_MARGIN = 7.0f, NO_MARGIN = 0.0f;
constexpr u32 OVERFLOWED = 1 << 26;  // counted for a list that overflowed: more than all of a team's lists hold

template <class Source>
INLINE void finish(const Params& params, Storage& storage, const Team& team, const Source& source, ScoreBins bins,
                   const Crossing& crossing) {
  const Cutoff cutoff = find_cutoff(storage.cutoff, team, source, bins, crossing, params.k);
  write_passing(storage.warp_picks, source, cutoff, row_picks(params));
}

INLINE void select_in_rounds(const Params& params, Storage& storage, Extent extent, u32 progress) {
  Plan plan(params, extent);
  Team& team = plan.team;
  if (plan.path == Plan::IDLE) return;
  if (plan.path == Plan::SHORT) return write_short_row(params, storage, plan.row);
  if (progress == NOT_SAMPLED) {
    // Each block reads the extent ahead at its own time, so the others' guesses may have been right.
    if (!FROM_BATCH && plan.path != Plan::IN_PLACE) abandon_histogram(storage.one_pass, team, params.k);
    storage.sample.prepare();
    __syncthreads();
    Sample(plan.row, params.sample_density).take(storage.sample, four_nans(), four_nans(), 0);
    __syncthreads();
    rank_pivots(storage.sample, team.warp);
    __syncthreads();
  }
  Bracket bracket;
  for (float margin = USUAL_MARGIN;;) {
    const bool is_retry = margin != USUAL_MARGIN;
    bracket = bracket_at(storage.sample, Sample(plan.row, params.sample_density).ranks(params.k, margin));
    if (plan.path == Plan::IN_PLACE) break;
    if (is_retry || progress >= NOT_SAMPLED) {
      Filter<CHUNKS / 2> filter(plan.part);  // a narrower one leaves registers for the rest
      filter.start();
      progress = filter.run(storage.filter, bracket.floor, params.k, storage.list, params.capacity);
    }
    const CandidateList list = {storage.list, progress > params.capacity ? 0 : progress};
    if (progress > params.capacity && threadIdx.x == 0) storage.cutoff.histogram[0] = OVERFLOWED;
    const ScoreBins bins(bracket.low, bracket.high);
    const Crossing crossing = find_crossing(storage.cutoff, team, list, bins, params.k);
    const bool has_too_few = crossing.total < params.k;
    if (!has_too_few && crossing.total < OVERFLOWED) return finish(params, storage, team, list, bins, crossing);
    join_ranges(storage.cutoff, team, {});  // a round's second exchange lets its buffers be used again
    if (is_retry || (has_too_few && bracket.floor == LOWEST_KEY)) break;
    margin = has_too_few ? WIDE_MARGIN : NO_MARGIN;
  }
  const WindowScores all(plan.part);
  const ScoreBins bins(bracket.low, bracket.high);
  const Crossing crossing = find_crossing(storage.cutoff, team, all, bins, params.k);
  if (crossing.total < params.k) {
    if (write_if_short(params, storage)) return;
    if (team.rank == 0) row_picks(params).pad_from(crossing.total);
  }
  finish(params, storage, team, all, bins, crossing);
}
