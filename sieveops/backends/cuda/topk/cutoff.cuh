// Finds the exact k-th best of a team's scores. A histogram locates the bin that holds it. A small bin is ranked
// outright; a crowded one is either all one value, or is split into finer bins over its members' range.
//
// A source of scores has `for_each(visit)`, which spreads this block's scores over its threads and leaves out NaN and
// -inf. In a team every round makes two exchanges, counts and then members or ranges. Each needs word from every
// block, which is what makes it safe to overwrite the buffers of the other.
#pragma once
#include "topk/team.cuh"

constexpr int BINS = 128;
constexpr u32 MAX_MEMBERS = 128;
constexpr int INFINITE_KEY = 0x7f800000;

// Integers ordered like the floats, with no gap and with one key for both zeros.
INLINE int key_of(float score) {
  const int bits = __float_as_int(score);
  return bits < 0 ? static_cast<int>(0x80000000u - bits) : bits;
}

INLINE float score_of(int key) { return __uint_as_float(key < 0 ? 0x80000000u - key : key); }

struct KeyRange {
  int low, high;
};

// Equal steps of score, with open ends. Rounding up leaves bin 0 to `low` and below, so ties at `low` have a bin of
// their own. It is monotonic for any range, empty or infinite too, as saturation takes NaN to 0.
struct ScoreBins {
  float low, scale;

  INLINE ScoreBins(float low, float high) : low(low), scale(__fdividef(1.0f, fmaxf(high - low, 0.0f))) {}
  INLINE u32 operator()(float score) const {
    return __float_as_uint(__fmaf_ru(__saturatef((score - low) * scale), BINS - 1, 0x1p23f)) % BINS;
  }
};

// Equal steps of key. A score outside the range gets no bin.
struct KeyBins {
  u32 low, span, shift;

  INLINE explicit KeyBins(KeyRange range) : low(range.low), span(range.high - low), shift(32 - __clz(span / BINS)) {}
  INLINE u32 operator()(float score) const {
    const u32 offset = key_of(score) - low;
    return offset <= span ? offset >> shift : BINS;
  }
};

// Where a histogram's count from the top reaches the number wanted. Only the first two hold if it never does.
struct alignas(16) Crossing {
  u32 total, earlier_total;  // "earlier" counts the blocks of lower rank
  u32 bin, members, earlier_members, above, earlier_above;
};

// The picks are the scores above `score`, and each block's first `ties` that equal it.
struct alignas(16) Cutoff {
  float score;
  u32 ties;
  u32 earlier_picks;
};

struct CutoffStorage {
  alignas(16) u32 histogram[BINS];  // zero between rounds
  uint4 histograms[MAX_TEAM][32];
  alignas(16) float members[MAX_MEMBERS];
  uint4 ranges[MAX_TEAM];
  uint2 warp_ranges[WARPS];
  Crossing crossing;
  Cutoff cutoff;
  u32 members_found;
  mbarrier::Barrier counts_sent, members_sent;

  INLINE void prepare() {
    if (threadIdx.x < BINS) histogram[threadIdx.x] = 0;
    if (threadIdx.x == 0) {
      mbarrier::init(counts_sent, 1);
      mbarrier::init(members_sent, 1);
    }
  }
};

INLINE void add_to(uint4& sum, uint4 term) { sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w}; }

// One warp's work; each lane holds four bins' counts.
INLINE void locate_crossing(Crossing& crossing, uint4 all, uint4 earlier, u32 wanted) {
  const u32 counts[4] = {all.x, all.y, all.z, all.w}, earlier_counts[4] = {earlier.x, earlier.y, earlier.z, earlier.w};
  const u32 sum = all.x + all.y + all.z + all.w, earlier_sum = earlier.x + earlier.y + earlier.z + earlier.w;
  const u32 total = warp::sum(sum), earlier_total = warp::sum(earlier_sum);
  u32 above = total - warp::inclusive_sum_predicated(sum),
      earlier_above = earlier_total - warp::inclusive_sum_predicated(earlier_sum);
  Crossing found = {total, earlier_total};
  const bool is_here = total < wanted ? lane_index() == 0 : above < wanted && above + sum >= wanted;
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    if (above < wanted) {
      found = {total, earlier_total, lane_index() * 4u + i, counts[i], earlier_counts[i], above, earlier_above};
    }
    above += counts[i];
    earlier_above += earlier_counts[i];
  }
  if (is_here) crossing = found;
}

template <class Source, class Bins>
INLINE Crossing find_crossing(CutoffStorage& storage, const Team& team, const Source& source, Bins bins, u32 wanted) {
  source.for_each([&](float score) {
    const u32 bin = bins(score);
    if (bin < BINS) atomicAdd(&storage.histogram[bin], 1);
  });
  __syncthreads();
  const int lane = lane_index(), warp = warp_index();
  const uint4* own = reinterpret_cast<const uint4*>(storage.histogram);
#pragma unroll
  for (int i = 0; i < ceil_div(MAX_TEAM, WARPS); ++i) {
    const int rank = warp + i * WARPS;
    if (team.size > 1 && rank < team.size) {
      cluster::send(&storage.histograms[team.rank][lane], own[lane], storage.counts_sent, rank);
    }
  }
  if (warp == 0) {
    uint4 all = {}, earlier = {};
    if (team.size == 1) {
      all = own[lane];
    } else {
      receive(team, storage.counts_sent, team.size * sizeof(storage.histogram));
#pragma unroll
      for (int first = 0; first < MAX_TEAM; first += 4) {
        if (first >= team.size) break;
#pragma unroll
        for (int rank = first; rank < first + 4; ++rank) {
          if (rank == team.rank) earlier = all;
          add_to(all, rank < team.size ? storage.histograms[rank][lane] : uint4{});
        }
      }
    }
    locate_crossing(storage.crossing, all, earlier, wanted);
    if (lane == 0) storage.members_found = 0;
  }
  __syncthreads();
  if (threadIdx.x < BINS) storage.histogram[threadIdx.x] = 0;
  return storage.crossing;
}

// Gives every block all members of the crossing bin, in rank order, and finds the last of them that is picked.
template <class Source, class Bins>
INLINE Cutoff rank_members(CutoffStorage& storage, const Team& team, const Source& source, Bins bins,
                           const Crossing& crossing, u32 wanted) {
  source.for_each([&](float score) {
    if (bins(score) != crossing.bin) return;
    float* slot = &storage.members[(crossing.earlier_members + atomicAdd(&storage.members_found, 1)) % MAX_MEMBERS];
    if (team.size == 1) {
      *slot = score;
    } else {
#pragma unroll 2
      for (int rank = 0; rank < team.size; ++rank)
        cluster::send(slot, __float_as_uint(score), storage.members_sent, rank);
    }
  });
  if (team.size == 1) {
    __syncthreads();
  } else {
    receive(team, storage.members_sent, crossing.members * sizeof(float));
  }

  const u32 lane = lane_index();
#pragma unroll 1
  for (u32 pivot = warp_index(); pivot < crossing.members; pivot += WARPS) {
    const float score = storage.members[pivot];
    // A byte each: members up to the pivot, those in earlier blocks, and its other ties.
    u32 tallies = 0;
#pragma unroll 1
    for (u32 index = lane; index < crossing.members; index += 32) {
      const float other = storage.members[index];
      const bool is_tie = other == score, is_earlier = index < crossing.earlier_members;
      if (other > score || (is_tie && index <= pivot)) tallies += is_earlier ? 0x101 : is_tie ? 0x10001 : 1;
    }
    tallies = warp::sum(tallies);
    if (lane == 0 && (tallies & 0xff) == wanted - crossing.above) {
      storage.cutoff = {score, tallies >> 16 & 0xff, crossing.earlier_above + (tallies >> 8 & 0xff)};
    }
  }
  __syncthreads();
  return storage.cutoff;
}

// The union of each thread's range over the team.
INLINE KeyRange join_ranges(CutoffStorage& storage, Team& team, KeyRange range) {
  const auto over_warp = [](int low, int high) {
    return KeyRange{__reduce_min_sync(FULL_WARP, low), __reduce_max_sync(FULL_WARP, high)};
  };
  const int lane = lane_index(), warp = warp_index();
  range = over_warp(range.low, range.high);
  if (lane == 0) storage.warp_ranges[warp] = make_uint2(range.low, range.high);
  __syncthreads();
  range = over_warp(storage.warp_ranges[lane % WARPS].x, storage.warp_ranges[lane % WARPS].y);
  if (team.size == 1) return range;
  if (threadIdx.x < team.size) {
    cluster::send(&storage.ranges[team.rank], make_uint4(range.low, range.high, 0, 0), storage.members_sent, lane);
  }
  receive(team, storage.members_sent, team.size * sizeof(uint4));
  team.parity ^= 1;
  const uint4 other = storage.ranges[min(lane, team.size - 1)];
  return over_warp(other.x, other.y);
}

template <class Source, class Bins>
INLINE KeyRange range_of_bin(CutoffStorage& storage, Team& team, const Source& source, Bins bins, u32 bin) {
  float low = infinity(), high = -infinity();
  source.for_each([&](float score) {
    if (bins(score) != bin) return;
    low = fminf(low, score);
    high = fmaxf(high, score);
  });
  return join_ranges(storage, team, {key_of(low), key_of(high)});
}

// Goes on from a first histogram to the cutoff of the best k. Each round takes 7 bits off the range.
template <class Source, class Bins>
INLINE Cutoff find_cutoff(CutoffStorage& storage, Team team, const Source& source, Bins bins, Crossing crossing,
                          u32 k) {
  if (UNLIKELY(crossing.total <= k)) return {-infinity(), 0, crossing.earlier_total};
  if (!UNLIKELY(crossing.members > MAX_MEMBERS)) return rank_members(storage, team, source, bins, crossing, k);

  KeyRange range = range_of_bin(storage, team, source, bins, crossing.bin);
  for (u32 wanted = k, earlier_picks = 0;;) {
    wanted -= crossing.above;
    earlier_picks += crossing.earlier_above;
    if (range.low >= range.high) {
      const u32 earlier_ties = min(wanted, crossing.earlier_members);
      return {score_of(range.low), wanted - earlier_ties, earlier_picks + earlier_ties};
    }
    const KeyBins finer(range);
    crossing = find_crossing(storage, team, source, finer, wanted);
    if (crossing.members <= MAX_MEMBERS) {
      crossing.earlier_above += earlier_picks;
      return rank_members(storage, team, source, finer, crossing, wanted);
    }
    range = range_of_bin(storage, team, source, finer, crossing.bin);
  }
}
