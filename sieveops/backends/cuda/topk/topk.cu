// Each row's best k positions, exactly, in ascending order.
//
// A cluster takes a row and splits its true length among as many of its blocks as that is worth. A sample gives a
// floor that about 1.5 k scores reach (sample.cuh); one pass over the row lists those in shared memory, in position
// order (filter.cuh); the exact cutoff is found in the list (cutoff.cuh), and what passes is written (picks.cuh).
// A floor that proves too high is lowered once. If that fails too, or the list overflows, the last two steps run on
// the row itself. Many rows are bound by reading them once, and few by the latency of these steps.
#include "batch.cuh"
#include "topk/filter.cuh"
#include "topk/sample.cuh"

struct Params {
  const Score* scores;
  int* out;
  float* out_scores;
  i64 stride, out_stride, out_scores_stride, width;
  int k;
  int capacity;  // of the list
  int cluster_size;
  int first_row;  // within the batch
#if FROM_BATCH
  BatchView batch;
#else
  const int* lengths;
  const int* column_starts;
#endif
};

constexpr float FIRST_MARGIN = 3.3f, SECOND_MARGIN = 7.0f;  // in deviations
constexpr u32 OVERFLOWED = 1 << 26;  // counted for a list that overflowed: more than all of a team's lists hold

struct Storage {
  CutoffStorage cutoff;
  SampleStorage sample;
  FilterStorage filter;
  uint2 warp_picks[WARPS], warp_seen[WARPS];
};

// The columns [start, start + length) of a row, as far as they exist.
INLINE Window window_of(const Score* row, i64 width, int start, int length) {
  const i64 first = max(start, 0), end = min(static_cast<i64>(start) + length, width);
  const u32 size = max(end - first, 0ll), lead = reinterpret_cast<u64>(row + first) % 16 / sizeof(Score);
  const bool is_ragged = first < lead || first - lead + ceil_div(lead + size, PER_VECTOR) * PER_VECTOR > width;
  return {row + first - lead, lead, lead + size, static_cast<u32>(first - start - lead), is_ragged};
}

// Equal parts for the first `team.size` blocks. A short row is done sooner by one block, which has no exchanges.
INLINE Window part_of(const Window& row, int cluster_size, Team& team) {
  const u32 length = row.end - row.begin;
  team.size = length <= SOLO_LENGTH ? 1 : min(cluster_size, 1 << (32 - __clz((length - 1) / LEAST_PART)));
  const u32 share = ceil_div((row.end >> (31 - __clz(team.size))) + ((row.end & team.size - 1) != 0), 32u) * 32;
  Window part = row;
  part.begin = max(row.begin, team.rank * share);
  part.end = min(row.end, (team.rank + 1) * share);
  return part;
}

#if FROM_BATCH
// Scores 0 for the positions that a row sees.
struct SeenPositions {
  static constexpr int BATCH = 4;
  const BatchView& batch;
  const RowView& row;
  u32 size;

  INLINE float score(u32 index) const { return locate(batch, row, index).page >= 0 ? 0.0f : -infinity(); }
};

// If the row sees k positions or fewer, the team's first block writes them all.
INLINE bool write_if_short(Storage& storage, const SeenPositions& seen, const Score* scores, const Picks& picks) {
  const Cutoff all = {-infinity(), 0, 0};
  const WarpSums counts = count_picks(storage.warp_seen, seen, all);
  if (counts.total.x > picks.k) return false;
  if (cluster_rank() == 0) {
    place_picks(seen, all, counts, [&](u32 slot, u32 position, float) {
      picks.write(slot, position, picks.scores ? widen(scores[position]) : 0.0f);
    });
    picks.pad_from(counts.total.x);
  }
  return true;
}
#endif

// `write_if_short` is offered a row that has fewer than k scores to pick, and says whether it dealt with it.
template <class Source, class WriteIfShort>
INLINE void finish(Storage& storage, const Team& team, const Source& source, ScoreBins bins, const Crossing& crossing,
                   const Picks& picks, WriteIfShort write_if_short) {
  if (UNLIKELY(crossing.total < picks.k)) {
    if (write_if_short()) return;
    if (team.rank == 0) picks.pad_from(crossing.total);
  }
  const Cutoff cutoff = find_cutoff(storage.cutoff, team, source, bins, crossing, picks.k);
  place_picks(source, cutoff, count_picks(storage.warp_picks, source, cutoff),
              [&](u32 slot, u32 index, float score) { picks.write(slot, source.position(index), score); });
}

// Ends a round of exchanges after its counts, with the second exchange that lets the buffers be used again.
INLINE void abandon_round(Storage& storage, Team& team) { join_ranges(storage.cutoff, team, {}); }

template <class WriteIfShort>
INLINE void select(Storage& storage, Team team, const Window& row, const Window& part, u32 capacity, const Picks& picks,
                   WriteIfShort write_if_short) {
  extern __shared__ Candidate candidates[];
  const Sample sample(row, picks.k);
  Filter filter(part);
  int2 ranks = sample.ranks(FIRST_MARGIN);
  sample.take(storage.sample);
  Bracket bracket;
  for (bool is_retry = false;; is_retry = true) {
    bracket = bracket_at(storage.sample, ranks);
    if (UNLIKELY(capacity == 0)) break;
    CandidateList list = {candidates, filter.run(storage.filter, bracket.floor, picks.k, candidates, capacity)};
    if (UNLIKELY(list.size > capacity)) {
      list.size = 0;
      if (threadIdx.x == 0) storage.cutoff.histogram[0] = OVERFLOWED;
    }
    const ScoreBins bins(bracket.range);
    const Crossing crossing = find_crossing(storage.cutoff, team, list, bins, picks.k);
    if (!UNLIKELY(crossing.total >= OVERFLOWED || (crossing.total < picks.k && bracket.floor > LOWEST_KEY))) {
      return finish(storage, team, list, bins, crossing, picks, write_if_short);
    }
    abandon_round(storage, team);
    if (is_retry || crossing.total >= OVERFLOWED) break;
    ranks = Sample(row, picks.k).ranks(SECOND_MARGIN);
    filter.restart();
  }
  const WindowScores all(part);
  const ScoreBins bins(bracket.range);
  finish(storage, team, all, bins, find_crossing(storage.cutoff, team, all, bins, picks.k), picks, write_if_short);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) topk(const __grid_constant__ Params params) {
  __shared__ Storage storage;
  storage.cutoff.prepare();
  storage.sample.prepare();
  __syncthreads();
  if (params.cluster_size > 1) cluster_arrive_relaxed();

  const u32 index = blockIdx.x >> (31 - __clz(params.cluster_size));
  const Score* scores = params.scores + index * params.stride;
  const Picks picks = {params.out + index * params.out_stride,
                       params.out_scores ? params.out_scores + index * params.out_scores_stride : nullptr,
                       static_cast<u32>(params.k)};
  wait_for_inputs();
  allow_next_kernel();
#if FROM_BATCH
  const RowView view = view_row(params.batch, params.first_row + index);
  const int start = 0, length = view.length;
  const SeenPositions seen = {params.batch, view, static_cast<u32>(length)};
  const auto if_short = [&] { return write_if_short(storage, seen, scores, picks); };
#else
  const int start = params.column_starts ? params.column_starts[index] : 0;
  const int length = params.lengths ? params.lengths[index] : 0x7fffffff;
  const auto if_short = [] { return false; };
#endif
  if (params.cluster_size > 1) cluster_wait();

  Team team = {static_cast<int>(cluster_rank()), 1, 0};
  if (FROM_BATCH && UNLIKELY(length <= params.k)) {
    if (team.rank == 0) if_short();
    return;
  }
  const Window row = window_of(scores, params.width, start, length), part = part_of(row, params.cluster_size, team);
  if (team.rank < team.size) select(storage, team, row, part, params.capacity, picks, if_short);
}
