// The steps that settle nearly every row, overlapped with the previous kernel and with each other.
#pragma once
#include "topk/rounds.cuh"

// For Blackwell, NVRTC 12 would spill this variant's widest filter.
constexpr int FILTER_LAYERS = FROM_BATCH && __CUDA_ARCH__ >= 1000 && __CUDACC_VER_MAJOR__ < 13 ? CHUNKS / 2 : CHUNKS;

// The plan is made while the previous kernel still runs, from an extent that is read ahead.
#if FROM_BATCH
// The kernel that writes the logits has waited for whatever wrote the batch, and it runs unless all rows are short.
INLINE Extent extent_ahead(const Params& params, Storage&) {
  if (params.batch.limit <= params.k) wait_for_inputs();
  return {0, view_row(params.batch, params.first_row + row_index(params)).length};
}

INLINE Extent settled_extent(const Params&, Extent ahead) { return ahead; }
#else
INLINE int load_or(const int* values, u32 index, int absent) {
  return values ? memory::load_relaxed(values + index) : absent;
}

INLINE Extent settled_extent(const Params& params, Extent) {
  return {load_or(params.column_starts, row_index(params), 0), load_or(params.lengths, row_index(params), 0x7fffffff)};
}

// Only a guess, which may differ within a cluster. A wrong one leads to loads within the row, which are dropped.
INLINE Extent extent_ahead(const Params& params, Storage& storage) {
  if (threadIdx.x == 0) storage.guess = settled_extent(params, {});
  __syncthreads();
  return storage.guess;
}
#endif

// The usual path. Returns its progress.
INLINE u32 select_as_planned(const Params& params, Storage& storage, Extent guess) {
  const Plan plan(params, guess);
  if (FROM_BATCH && plan.path == Plan::IDLE) return DONE;
  const Sample sample(plan.row, params.sample_density);
  const FourScores *first_at = sample.find(threadIdx.x), *second_at = sample.find(threadIdx.x + THREADS);
  Ranks ranks;

  // Returns whether the plan stands. The empty statements have their operands worked out while there is time.
  const auto take_sample = [&](auto start_loads) {
    asm volatile("" ::"l"(first_at), "l"(second_at));
    wait_for_inputs();
    FourScores first = four_nans(), second = four_nans();
    if (threadIdx.x < sample.count) first = *first_at;
    if (threadIdx.x + THREADS < sample.count) second = *second_at;
    const Extent extent = settled_extent(params, guess);
    start_loads();
    allow_next_kernel();
    storage.prepare(params);
    ranks = sample.ranks(params.k, USUAL_MARGIN);
    asm volatile("" ::"r"(ranks.low), "r"(ranks.high));
    sample.take(storage.sample, first, second, 2);
    __syncthreads();
    if (params.cluster_shift) cluster::wait();
    return FROM_BATCH || __all_sync(FULL_WARP, extent.start == guess.start && extent.length == guess.length);
  };
  const auto select = [&](const auto& held, const Run& scores, const Bracket& bracket) {
    const BinEdges edges(bracket.low, bracket.high);
    return select_by_histogram(storage.one_pass, storage.staged(), plan.team, held, scores, edges, row_picks(params));
  };

  Run scores;
  if (plan.path == Plan::COPY) {
    const PartCopy copy(&storage.list->score, plan.part);
    const bool stands = take_sample([&] { copy.start(); });
    if (stands) rank_pivots(storage.sample, plan.team.warp);
    copy.finish();
    if (UNLIKELY(!stands)) return NOT_SAMPLED;
    __syncthreads();
    copy.load(scores);
    return select(copy, scores, bracket_at(storage.sample, ranks)) ? DONE : NOT_LISTED;
  }
  if (plan.path == Plan::LIST) {
    Filter<FILTER_LAYERS> filter(plan.part);
    if (UNLIKELY(!take_sample([&] { filter.start(); }))) return NOT_SAMPLED;
    filter.look_ahead();
    rank_pivots(storage.sample, plan.team.warp);
    __syncthreads();
    const Bracket bracket = bracket_at(storage.sample, ranks);
    const u32 listed = filter.run(storage.filter, bracket.floor, params.k, storage.list, params.capacity);
    const bool is_held = listed <= min(params.capacity, HeldList::MAX_SIZE);
    if (UNLIKELY(!is_held)) storage.one_pass.abandon(params.k);
    const HeldList list({storage.list, is_held ? listed : 0});
    list.load(scores);
    return select(list, scores, bracket) ? DONE : listed;
  }
  wait_for_inputs();
  allow_next_kernel();
  storage.prepare(params);
  if (params.cluster_shift) cluster::wait();
  return NOT_SAMPLED;
}
