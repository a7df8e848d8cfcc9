// The usual path to the picks: one histogram over a team's scores, which each block holds in registers.
//
// The bin in which the count from the top reaches k has a dozen members or so. Scores above it are picks, and its
// members go to every block, which ranks them outright. Every instruction here adds to a short launch's latency.
//
// A held source gives each thread `run` adjacent scores, up to 32: `load(scores)` fetches them, with NaN for none,
// and `score(index)` and `position(index)` look one up again.
#pragma once
#include "topk/picks.cuh"

constexpr int HISTOGRAM_BINS = 256;
constexpr int CHUNK = 8;                // adjacent scores
constexpr int CHUNKS = 4;               // the most that a thread holds
constexpr u32 LAYER = THREADS * CHUNK;  // one chunk from each thread
using Run = float[CHUNKS * CHUNK];
constexpr u32 MAX_RANKED = 128;
constexpr u32 FEW_PICKS = 640;  // of a block; more are lined up before they are written
constexpr u32 MAX_STAGED = 4096;
using Staged = u16[MAX_STAGED];
static_assert(THREADS == HISTOGRAM_BINS, "a thread stands for each bin");

// Bin b holds the scores in (edge(b), edge(b + 1)], and the last bin all above. The step is a power of two and the
// edges are multiples of it, so comparing with an edge agrees exactly with working out the bin.
struct BinEdges {
  float span, scale, offset;

  INLINE BinEdges(float low, float high) {
    const float middle = fminf(fmaxf(0.5f * (low + high), -0x1p100f), 0x1p100f);
    const float wanted = fminf(fmaxf(high - low, fmaf(fabsf(middle), 0x1p-14f, 0x1p-100f)), 0x1p100f);
    span = __uint_as_float(__float_as_uint(wanted) + 0x7fffff & 0x7f800000);
    scale = __uint_as_float(0x7f000000 - __float_as_uint(span));
    constexpr float ROUNDER = 0x1.8p23f / HISTOGRAM_BINS;
    offset = (ROUNDER + 0.5f) - __fmaf_rn(middle, scale, ROUNDER);
  }

  INLINE float edge(u32 bin) const { return fmaf(bin, 1.0f / HISTOGRAM_BINS, -offset) * span; }

  // One more than the bin; 0 for NaN and for scores under the bins. The bits of a subnormal count its steps.
  INLINE u32 slot(float score) const {
    float fraction;
    asm("fma.rp.sat.f32 %0, %1, %2, %3;" : "=f"(fraction) : "f"(score), "f"(scale), "f"(offset));
    return __float_as_uint(__fmaf_ru(fraction, __uint_as_float(HISTOGRAM_BINS), 0.0f));
  }
};

struct HistogramStorage {
  static constexpr int FIRST_BIN = 4;  // aligned, after a slot for what is under the bins

  alignas(16) u32 histogram[FIRST_BIN + HISTOGRAM_BINS];
  alignas(16) u16 from_top[MAX_TEAM][HISTOGRAM_BINS + 8];  // each block's count in a bin and the higher ones
  alignas(16) u64 members[MAX_RANKED];                     // ordered like their claims to be picked
  u32 better[MAX_RANKED];                                  // how many members come before each
  u32 warp_picks[WARPS];
  u32 members_found;
  mbarrier::Barrier counts_sent, members_sent;

  INLINE void prepare() {
    histogram[FIRST_BIN + threadIdx.x] = 0;
    if (threadIdx.x < MAX_RANKED) members[threadIdx.x] = better[threadIdx.x] = 0;
    if (threadIdx.x < MAX_TEAM) from_top[threadIdx.x][HISTOGRAM_BINS] = 0;
    if (threadIdx.x == 0) {
      members_found = 0;
      mbarrier::init(counts_sent, 1);
      mbarrier::init(members_sent, 1);
    }
  }

  // Makes the whole team give up, by crowding the last bin.
  INLINE void abandon(u32 k) {
    if (threadIdx.x == 0) histogram[FIRST_BIN + HISTOGRAM_BINS - 1] = k + MAX_RANKED;
  }
};

// Gives the team this block's counts from the top, and returns how many bins have k scores or more in them and above.
INLINE u32 count_bins_reaching(HistogramStorage& storage, const Team& team, u32 k) {
  const int group = 31 - lane_index(), warp = team.warp;
  if (warp < team.size) {
    const uint4* counts = reinterpret_cast<const uint4*>(storage.histogram + HistogramStorage::FIRST_BIN) + 2 * group;
    const uint4 low = counts[0], high = counts[1];
    const u32 from_6 = high.z + high.w, from_4 = high.x + high.y + from_6, from_2 = low.z + low.w + from_4;
    const u32 sum = low.x + low.y + from_2, higher = warp::inclusive_sum_predicated(sum) - sum;
    const auto pair = [&](u32 from_even, u32 even) { return higher * 0x10001 + (from_even * 0x10001 - (even << 16)); };
    const uint4 packed = {pair(sum, low.x), pair(from_2, low.z), pair(from_4, high.x), pair(from_6, high.z)};
    uint4* const destination = reinterpret_cast<uint4*>(storage.from_top[team.rank]) + group;
    if (team.size == 1) {
      *destination = packed;
    } else {
#pragma unroll
      for (int first = 0; first < MAX_TEAM; first += WARPS) {
        if (first < team.size) cluster::send(destination, packed, storage.counts_sent, first + warp);
      }
    }
  }
  if (team.size == 1) {
    __syncthreads();
  } else {
    receive(team, storage.counts_sent, team.size * HISTOGRAM_BINS * sizeof(u16));
  }
  u32 total = 0;
#pragma unroll
  for (int rank = 0; rank < MAX_TEAM; ++rank) {
    if (rank > 0 && (rank & rank - 1) == 0 && rank >= team.size) break;
    total += storage.from_top[rank][threadIdx.x];
  }
  return __syncthreads_count(total >= k);
}

// For a block that has no scores to count: its team may be waiting for them, and must give up on the one-pass histogram
// too.
INLINE void abandon_histogram(HistogramStorage& storage, const Team& team, u32 k) {
  storage.abandon(k);
  __syncthreads();
  count_bins_reaching(storage, team, k);
}

// The team's counts about the crossing bin. "Earlier" ones are those of the blocks of lower rank.
struct TeamCounts {
  u32 above, members, earlier_above, earlier_members, own_above, own_members;

  INLINE TeamCounts(const HistogramStorage& storage, const Team& team, u32 bin) {
    const int rank = lane_index();
    const u16* const from_top = storage.from_top[min(rank, team.size - 1)] + bin;
    const u32 higher = from_top[1], in_bin = min(from_top[0] - higher, MAX_RANKED + 1);
    const u32 counts = rank < team.size ? higher + (in_bin << 16) : 0;
    const u32 all = warp::sum(counts), earlier = warp::sum(rank < team.rank ? counts : 0);
    const u32 own = warp::sum(rank == team.rank ? counts : 0);
    above = all & 0xffff, earlier_above = earlier & 0xffff, own_above = own & 0xffff;
    members = all >> 16, earlier_members = earlier >> 16, own_members = own >> 16;
  }
};

// A member's low word names its block, its thread and its bit in that thread's mask, and falls as its position rises.
INLINE u32 place_of(int rank, u32 thread, u32 bit) { return ~(rank * THREADS + thread) * 32 + bit; }

// Gives every block all members. A thread's masks have its first score at bit 31.
template <class Held>
INLINE void exchange_members(HistogramStorage& storage, const Team& team, const Held& held,
                             const TeamCounts& team_counts, u32 mask) {
  u64* const own = storage.members + team_counts.earlier_members;
  while (mask) {
    const u32 bit = highest_bit(mask), slot = take_ticket(storage.members_found);
    const u32 key = key_of(held.score(threadIdx.x * held.run + 31 - bit)) ^ 0x80000000;
    own[slot] = static_cast<u64>(key) << 32 | place_of(team.rank, threadIdx.x, bit);
    mask ^= 1u << bit;
  }
  __syncthreads();
#pragma unroll 1
  for (u32 index = lane_index(); index < team_counts.own_members; index += 32) {
#pragma unroll
    for (int first = 0; first < MAX_TEAM; first += WARPS) {
      const int rank = first + team.warp;
      if (rank < team.size && rank != team.rank) cluster::send(own + index, own[index], storage.members_sent, rank);
    }
  }
}

// What is picked of a thread's run, and where it goes.
struct RunPicks {
  u32 mask, slot;
  u32 block_first, block_end;  // slots
};

// A lane stands for a member, and each warp compares it with its share of the others.
INLINE void count_better(HistogramStorage& storage, const Team& team, u32 members) {
#pragma unroll 1
  for (u32 first = 4 * team.warp; first < members; first += 4 * WARPS) {
    const ulonglong2* const pairs = reinterpret_cast<const ulonglong2*>(storage.members + first);
    const ulonglong2 one = pairs[0], other = pairs[1];
    u32 base = 0;
#pragma unroll 1
    do {
      const u64 member = storage.members[base + lane_index()];
      const u32 better = (one.x > member) + (one.y > member) + (other.x > member) + (other.y > member);
      atomicAdd(&storage.better[base + lane_index()], better);
    } while (UNLIKELY((base += 32) < members));
  }
  __syncthreads();
}

// Adds the members that are picked to the masks and slots.
INLINE void pick_members(const HistogramStorage& storage, const Team& team, const TeamCounts& team_counts, u32 k,
                         RunPicks& picks) {
  const u32 own_place = place_of(team.rank, threadIdx.x, 0), warp_place = own_place & ~1023u;
  u32 first = 0;
#pragma unroll 1
  do {
    // An unused entry comes after all members, which are enough to make k.
    const u32 index = first + lane_index(), stored = static_cast<u32>(storage.members[index]);
    const u32 place = storage.better[index] < k - team_counts.above ? stored : 0;
    const u32 counts = warp::sum((place > warp_place + 1023) + (place > place_of(team.rank, 0, 31) ? 0x100 : 0) +
                                 (place >= place_of(team.rank, THREADS - 1, 0) ? 0x10000 : 0));
    picks.slot += counts & 0xff, picks.block_first += counts >> 8 & 0xff, picks.block_end += counts >> 16;
    for (u32 lanes = __ballot_sync(FULL_WARP, place - warp_place < 1024); lanes;) {
      const u32 lane = highest_bit(lanes), offset = __shfl_sync(FULL_WARP, place, lane) - own_place;
      lanes ^= 1u << lane;
      picks.mask |= offset < 32 ? 1u << offset : 0;
      picks.slot += static_cast<int>(offset) >= 32;
    }
  } while (UNLIKELY((first += 32) < team_counts.members));
}

// A store of scattered words takes a cycle for each, so many picks are lined up in shared memory first.
template <class Held>
INLINE void write_lined_up(Staged& staged, const Held& held, const RunPicks& own, int* positions) {
  const u32 first = threadIdx.x * held.run, count = own.block_end - own.block_first;
  u32 address = shared_address(staged + (own.slot - own.block_first));
#pragma unroll
  for (int i = 0; i < CHUNK * CHUNKS; ++i) {
    if (i % CHUNK == 0 && i >= held.run) break;
    const u32 bit = own.mask & 0x80000000u >> i;
    asm volatile("{\n.reg .pred kept;\nsetp.ne.u32 kept, %1, 0;\n@kept st.shared.u16 [%0], %2;\n}"
                 :
                 : "r"(address), "r"(bit), "r"(first + i)
                 : "memory");
    address += bit ? sizeof(u16) : 0;
  }
  __syncthreads();
  constexpr int BATCH = 8, STEP = BATCH * THREADS;
  int* out = positions + own.block_first + threadIdx.x;
  const u16* indices = staged + threadIdx.x;
#pragma unroll 1
  for (int left = count - threadIdx.x; left > 0; left -= STEP, out += STEP, indices += STEP) {
    int found[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) found[i] = held.position(i * THREADS < left ? indices[i * THREADS] : 0);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i * THREADS < left) out[i * THREADS] = found[i];
    }
  }
}

template <class Held>
INLINE void write_picks(Staged& staged, const Held& held, RunPicks own, const Picks& picks) {
  const u32 first = threadIdx.x * held.run, count = own.block_end - own.block_first;
  if (count <= FEW_PICKS || count > MAX_STAGED) {
#pragma unroll 1
    for (u32 mask = own.mask, slot = own.slot; mask; ++slot) {
      const u32 bit = highest_bit(mask);
      picks.positions[slot] = held.position(first + 31 - bit);
      mask ^= 1u << bit;
    }
  } else {
    write_lined_up(staged, held, own, picks.positions);
  }
  if (UNLIKELY(picks.scores)) {
#pragma unroll 1
    for (; own.mask; own.mask ^= 1u << highest_bit(own.mask)) {
      picks.scores[own.slot++] = held.score(first + __clz(own.mask));
    }
  }
}

// Visits whole chunks.
template <class Visit>
INLINE void for_each_held(const Run& scores, u32 run, Visit visit) {
#pragma unroll
  for (int i = 0; i < CHUNKS * CHUNK; ++i) {
    if (i > 0 && i % CHUNK == 0 && i >= run) break;
    visit(scores[i]);
  }
}

// Returns false, in the whole team and with nothing written, if the k-th best is under the bins or in a crowded bin.
template <class Held>
INLINE bool select_by_histogram(HistogramStorage& storage, Staged& staged, const Team& team, const Held& held,
                                const Run& scores, const BinEdges& edges, const Picks& picks) {
  u32* const slots = storage.histogram + HistogramStorage::FIRST_BIN - 1;
  for_each_held(scores, held.run, [&](float score) { atomicAdd(slots + edges.slot(score), 1); });
  __syncthreads();
  const u32 reaching = count_bins_reaching(storage, team, picks.k);
  if (UNLIKELY(reaching == 0)) return false;
  const TeamCounts team_counts(storage, team, reaching - 1);

  // A NaN difference has a clear sign, and no edge is -0.
  const float low = edges.edge(reaching - 1), high = reaching == HISTOGRAM_BINS ? infinity() : edges.edge(reaching);
  u32 above = 0, reached = 0;
  for_each_held(scores, held.run, [&](float score) {
    above = __funnelshift_l(__float_as_uint(high - score), above, 1);
    reached = __funnelshift_l(__float_as_uint(low - score), reached, 1);
  });
  const u32 unused = 32 - ceil_div<u32>(held.run, CHUNK) * CHUNK, count = __popc(above);
  if (UNLIKELY(team_counts.members > MAX_RANKED)) return false;
  const int lane = lane_index(), warp = team.warp;
  const u32 warp_count = warp::sum(count);
  if (lane == 0) storage.warp_picks[warp] = warp_count;
  exchange_members(storage, team, held, team_counts, (reached ^ above) << unused);

  const u32 before =
      warp::sum(lane < warp ? storage.warp_picks[lane] : 0) + warp::inclusive_sum_predicated(count) - count;
  RunPicks own = {above << unused, team_counts.earlier_above + before, team_counts.earlier_above,
                  team_counts.earlier_above + team_counts.own_above};
  if (team.size > 1) receive(team, storage.members_sent, (team_counts.members - team_counts.own_members) * sizeof(u64));
  count_better(storage, team, team_counts.members);
  pick_members(storage, team, team_counts, picks.k, own);
  write_picks(staged, held, own, picks);
  return true;
}
