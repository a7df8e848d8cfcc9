// Guesses from a sample between which scores a row's k-th best lies. Only speed depends on the guess.
//
// The sample is spread evenly over the row and dealt into 128 groups, so small that at most half of them are expected
// to hold a pick. How many do is then close to binomial whatever the scores' distribution, and the groups' maxima at
// that rank, give or take a few deviations, bracket the k-th best. Every block of a team makes the same guess.
#pragma once
#include "topk/scores.cuh"

constexpr int GROUPS = 128;
constexpr u32 LEAST_SAMPLED = 32;  // a shorter row fits in one bin

struct SampleStorage {
  alignas(16) int maxima[4][32];
  int2 warp_brackets[WARPS];

  INLINE void prepare() {
    if (threadIdx.x < GROUPS) maxima[threadIdx.x / 32][lane_index()] = -INFINITE_KEY;
  }
};

struct Bracket {
  KeyRange range;
  int floor;  // the lowest key that is a candidate
};

constexpr int LOWEST_KEY = 1 - INFINITE_KEY;

// Vector v lies somewhere in the v-th stretch of the row, and gives one score to each of lane v % 32's four groups.
struct Sample {
  const FourScores* vectors;
  u32 last_vector, group_size, count;
  float stretch, share;
  FourScores first;

  // Starts the first load.
  INLINE Sample(const Window& row, u32 k) {
    const u32 length = row.end - row.begin, skipped = ceil_div(row.begin, 4u);
    // A smaller k is sampled no more densely, nor is a long row once each thread has a vector: a looser guess is cheaper.
    const u32 dense = __fdividef(length, 2.0f * max(k, 2048u)) + 0.01f;
    group_size = max(1u, min(dense, max(16u, dense / 2)));
    count = length < LEAST_SAMPLED ? 0 : 32 * group_size;
    vectors = reinterpret_cast<const FourScores*>(row.base) + skipped;
    last_vector = row.end / 4 - skipped - 1;
    stretch = __fdividef(last_vector + 1, count);
    if (threadIdx.x < count) first = load(threadIdx.x);
    share = fminf(__fdividef(k, length), 1.0f);
  }

  // The jitter keeps scores that repeat with the stretch's period from deceiving it.
  INLINE FourScores load(u32 vector) const {
    u32 hash = vector * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return vectors[min(static_cast<u32>((vector + hash * 0x1p-32f) * stretch), last_vector)];
  }

  INLINE void take(SampleStorage& storage) const {
    if (threadIdx.x < count) {
      float best[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) best[i] = fmaxf(unpack(&first.x, i), -infinity());
#pragma unroll 1
      for (u32 vector = threadIdx.x + THREADS; UNLIKELY(vector < count); vector += THREADS) {
        const FourScores more = load(vector);
#pragma unroll
        for (int i = 0; i < 4; ++i) best[i] = fmaxf(best[i], unpack(&more.x, i));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) atomicMax(&storage.maxima[i][lane_index()], key_of(best[i]));
    }
    __syncthreads();
  }

  // The ranks among the maxima, from 1 for the best, of a score below the k-th (x) and of one above it (y).
  INLINE int2 ranks(float deviations) const {
    const float chance = 1.0f - fast_exp2(group_size * __log2f(1.0f - share)), expected = GROUPS * chance;
    const float variance = fmaxf(expected * (1.0f - chance), 1e-3f), deviation = variance * rsqrtf(variance);
    // In a sorted row no two sampled picks share a group, so more groups hold one than chance would have it.
    const float if_sorted = GROUPS * share * group_size + 6.0f;
    return make_int2(fmaxf(expected + deviations * deviation + 1.5f, if_sorted), fmaxf(expected - 3.0f * deviation, 1.0f));
  }
};

// Each warp ranks its share of the maxima against all of them.
INLINE Bracket bracket_at(SampleStorage& storage, int2 ranks) {
  constexpr int PIVOTS = GROUPS / WARPS;
  const int lane = lane_index(), warp = warp_index();
  const int4 own = reinterpret_cast<const int4*>(storage.maxima)[lane];
  const int* pivots = &storage.maxima[0][0] + warp * PIVOTS;
  u32 better = 0;  // than pivot `lane % PIVOTS`
#pragma unroll
  for (int first = 0; first < PIVOTS; first += 4) {
    const int4 four = *reinterpret_cast<const int4*>(pivots + first);
    u32 tallies = 0;  // a byte for each pivot
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      asm("{\n.reg .pred beats;\nsetp.gt.s32 beats, %1, %2;\n@beats add.u32 %0, %0, %3;\n}"
          : "+r"(tallies)
          : "r"((&own.x)[i % 4]), "r"((&four.x)[i / 4]), "r"(1u << i / 4 * 8));
    }
    tallies = warp_sum(tallies);
    if (lane % PIVOTS / 4 == first / 4) better = tallies >> lane % 4 * 8 & 0xff;
  }
  const int pivot = pivots[lane % PIVOTS];
  const int2 least = make_int2(__reduce_min_sync(FULL_WARP, better < ranks.x ? pivot : INFINITE_KEY),
                               __reduce_min_sync(FULL_WARP, better < ranks.y ? pivot : INFINITE_KEY));
  if (lane == 0) storage.warp_brackets[warp] = least;
  __syncthreads();
  const int2 other = storage.warp_brackets[lane % WARPS];
  const int low = max(__reduce_min_sync(FULL_WARP, other.x), LOWEST_KEY);
  return {{low, __reduce_min_sync(FULL_WARP, other.y)}, ranks.x > GROUPS ? LOWEST_KEY : low};
}
