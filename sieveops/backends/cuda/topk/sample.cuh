// Guesses from a sample between which scores a row's k-th best lies. Only speed depends on the guess.
//
// The sample is spread evenly over the row and dealt into 128 groups, so small that at most half of them are expected
// to hold a pick. How many do is then close to binomial whatever the scores' distribution, and the groups' maxima at
// that rank, give or take a few deviations, bracket the k-th best. Every block of a team makes the same guess.
#pragma once
#include "topk/scores.cuh"

constexpr int GROUPS = 128;
constexpr int PIVOT_SETS = 2;  // of 32 maxima each
constexpr u32 LEAST_SAMPLED = 32;
constexpr float USUAL_MARGIN = 3.3f;  // in deviations: one row in 2000 has its k-th best under the bracket
constexpr int LOWEST_KEY = 1 - INFINITE_KEY;

struct SampleStorage {
  alignas(16) int maxima[4][32];
  u32 ranks[PIVOT_SETS][32];  // of the first maxima, the pivots: how many maxima are at least as high

  INLINE void prepare() {
    if (threadIdx.x < GROUPS) maxima[threadIdx.x / 32][lane_index()] = -INFINITE_KEY;
    if (threadIdx.x < PIVOT_SETS * 32) ranks[threadIdx.x / 32][lane_index()] = 0;
  }
};

// Among the maxima, from 1 for the best: the ranks of a score below the k-th best and of one above it.
struct Ranks {
  int low, high;
};

// Vector v lies somewhere in the v-th stretch of the row, and gives one score to each of lane v % 32's four groups.
struct Sample {
  const FourScores* vectors;
  u32 length, last_vector, group_size, count;
  float stretch;

  // `density` is the size of a group for each score of the row, in 2^-32.
  INLINE Sample(const Window& row, u32 density) : length(row.end - row.begin) {
    const u32 skipped = ceil_div(row.begin, 4u), dense = __umulhi(length, density);
    // A long row is sampled less densely: a looser guess is cheaper.
    group_size = max(1u, min(dense, max(16u, dense / 2)));
    count = length < LEAST_SAMPLED ? 0 : 32 * group_size;
    vectors = reinterpret_cast<const FourScores*>(row.base) + skipped;
    last_vector = row.end / 4 - skipped - 1;
    stretch = (last_vector + 1) * fast_reciprocal(32 * group_size);
  }

  // The jitter keeps scores that repeat with the stretch's period from deceiving it.
  INLINE const FourScores* find(u32 vector) const {
    u32 hash = vector * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return vectors + min(static_cast<u32>((vector + hash * 0x1p-32f) * stretch), last_vector);
  }

  // The caller has loaded this thread's first `loaded` vectors, up to two, with NaN for none.
  INLINE void take(SampleStorage& storage, const FourScores& first, const FourScores& second, u32 loaded) const {
    if (threadIdx.x >= count) return;
    float best[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) best[i] = fmaxf(fmaxf(unpack(&first.x, i), unpack(&second.x, i)), -infinity());
#pragma unroll 1
    for (u32 vector = threadIdx.x + loaded * THREADS; UNLIKELY(vector < count); vector += 2 * THREADS) {
      const FourScores one = *find(vector), other = *find(vector + THREADS < count ? vector + THREADS : vector);
#pragma unroll
      for (int i = 0; i < 4; ++i) best[i] = fmaxf(best[i], fmaxf(unpack(&one.x, i), unpack(&other.x, i)));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) atomicMax(&storage.maxima[i][lane_index()], key_of(best[i]));
  }

  INLINE Ranks ranks(u32 k, float deviations) const {
    const float share = fminf(k * fast_reciprocal(length), 1.0f);
    const float chance = 1.0f - fast_exp2(group_size * __log2f(1.0f - share)), expected = GROUPS * chance;
    const float variance = fmaxf(expected * (1.0f - chance), 1e-3f), deviation = variance * rsqrtf(variance);
    // In a sorted row no two sampled picks share a group, so more groups hold one than chance would have it.
    const float if_sorted = GROUPS * share * group_size + 6.0f;
    return {static_cast<int>(fmaxf(expected + deviations * deviation + 1.5f, if_sorted)),
            static_cast<int>(expected - 3.0f * deviation)};
  }
};

// Each warp compares its share of the maxima with the pivots. Block barriers must lie before and after.
INLINE void rank_pivots(SampleStorage& storage, int warp) {
  constexpr int VECTORS = GROUPS / WARPS / 4;
  const int4* const share = reinterpret_cast<const int4*>(storage.maxima) + warp * VECTORS;
  u32 counts[PIVOT_SETS] = {};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    const int4 four = share[i];
#pragma unroll
    for (int set = 0; set < PIVOT_SETS; ++set) {
      const int pivot = storage.maxima[set][lane_index()];
      count_if(counts[set], four.x >= pivot), count_if(counts[set], four.y >= pivot);
      count_if(counts[set], four.z >= pivot), count_if(counts[set], four.w >= pivot);
    }
  }
#pragma unroll
  for (int set = 0; set < PIVOT_SETS; ++set) atomicAdd(&storage.ranks[set][lane_index()], counts[set]);
}

struct Bracket {
  float low, high;
  int floor;  // the lowest key that is a candidate
};

// The nearest pivots outside the ranks. Where there is none, it reaches beyond the last one.
INLINE Bracket bracket_at(const SampleStorage& storage, Ranks ranks) {
  int low = -INFINITE_KEY, high = INFINITE_KEY;
#pragma unroll
  for (int set = 0; set < PIVOT_SETS; ++set) {
    const int pivot = storage.maxima[set][lane_index()], rank = storage.ranks[set][lane_index()];
    if (rank >= ranks.low) low = max(low, pivot);
    if (rank <= ranks.high) high = min(high, pivot);
  }
  low = __reduce_max_sync(FULL_WARP, low), high = __reduce_min_sync(FULL_WARP, high);
  Bracket bracket = {score_of(low), score_of(high), max(low, LOWEST_KEY)};
  if (UNLIKELY(low == -INFINITE_KEY || high == INFINITE_KEY)) {
    const int pivot = storage.maxima[0][lane_index()];
    const float least = score_of(__reduce_min_sync(FULL_WARP, pivot > -INFINITE_KEY ? pivot : INFINITE_KEY));
    const float most = score_of(__reduce_max_sync(FULL_WARP, pivot < INFINITE_KEY ? pivot : -INFINITE_KEY));
    if (low == -INFINITE_KEY) bracket.low = least - (most - least) / 2;
    if (high == INFINITE_KEY) bracket.high = most + (most - least) / 2;
  }
  return bracket;
}
