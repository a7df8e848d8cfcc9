// A launch's arguments, and what each block makes of them once it knows its row's length.
#pragma once
#include "include/batch.cuh"
#include "topk/copy.cuh"
#include "topk/filter.cuh"
#include "topk/sample.cuh"

struct Params {
  const Score* scores;
  int* out;
  float* out_scores;
  i64 stride, out_stride, out_scores_stride, width;
  int k;
  int capacity;       // of the list; 0 if k is too large for one
  int cluster_shift;  // log2 of the cluster's size
  int part_shift;     // a team is as large as leaves each block up to 2^part_shift scores
  int sample_density;
  int first_row;  // within the batch
#if FROM_BATCH
  BatchView batch;
#else
  const int* lengths;
  const int* column_starts;
#endif
};

// The columns [start, start + length) of a row.
struct Extent {
  int start, length;
};

struct alignas(128) Storage {
  HistogramStorage one_pass;
  SampleStorage sample;
  FilterStorage filter;
  CutoffStorage cutoff;
  uint2 warp_picks[WARPS], warp_seen[WARPS];
  Extent guess;
  alignas(128) Candidate list[1];  // as long as the launch allows; a copied part lies here too

  // In a cluster, `cluster::wait()` must follow.
  INLINE void prepare(const Params& params) {
    one_pass.prepare();
    sample.prepare();
    cutoff.prepare();
    if (params.cluster_shift) {
      mbarrier::fence_init();
      cluster::arrive_relaxed();
    }
    __syncthreads();
  }

  // A team that the one-pass histogram serves sends none of these histograms.
  INLINE Staged& staged() { return reinterpret_cast<Staged&>(cutoff.histograms); }
  static_assert(sizeof(Staged) <= sizeof(CutoffStorage::histograms));
};

INLINE u32 row_index(const Params& params) { return blockIdx.x >> params.cluster_shift; }
INLINE const Score* row_scores(const Params& params) { return params.scores + row_index(params) * params.stride; }

INLINE Picks row_picks(const Params& params) {
  const u32 index = row_index(params);
  float* const scores = params.out_scores ? params.out_scores + index * params.out_scores_stride : nullptr;
  return {params.out + index * params.out_stride, scores, static_cast<u32>(params.k)};
}

// A block's team, its part of the columns that exist, and its path to the picks. A team agrees on the path.
struct Plan {
  enum Path { IDLE, SHORT, COPY, LIST, IN_PLACE } path;
  Team team;
  Window row, part;

  // All threads give the same extent.
  INLINE Plan(const Params& params, Extent extent) {
    const Score* const scores = row_scores(params);
    const i64 start = FROM_BATCH ? 0 : warp::uniform(extent.start), first = max(start, 0ll);
    const u32 length = max(min(start + warp::uniform(extent.length), params.width) - first, 0ll);
    const u32 lead = reinterpret_cast<u64>(scores + first) % 16 / sizeof(Score);
    const i64 base = first - lead, end_of_vectors = base + ceil_div(lead + length, PER_VECTOR) * PER_VECTOR;
    const bool is_ragged = base < 0 || end_of_vectors > params.width;
    row = {scores + base, lead, lead + length, static_cast<u32>(base - start), is_ragged};

    const int shift = length <= params.k ? 0 : min(params.cluster_shift, 32 - __clz(length - 1 >> params.part_shift));
    team = {static_cast<int>(cluster::rank()), 1 << shift, warp_index(), 0};
    const u32 share = (row.end - 1 >> shift | 31) + 1;
    part = row;
    part.begin = max(row.begin, team.rank * share);
    part.end = min(row.end, (team.rank + 1) * share);
    const bool can_list = length >= LEAST_SAMPLED && params.capacity > 0 && share <= MAX_FILTERED;
    path = team.rank >= team.size ? IDLE
           : length <= params.k   ? SHORT
           : !can_list            ? IN_PLACE
           : share <= MAX_COPIED  ? COPY
                                  : LIST;
  }
};
