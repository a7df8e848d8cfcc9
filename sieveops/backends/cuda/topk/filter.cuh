// Streams a block's part of a row through registers and lists, in position order, the scores from a floor up.
//
// In each round a thread holds up to four chunks of 8 adjacent scores, and loads the next round's. One scan over the
// block places them all.
#pragma once
#include "topk/histogram.cuh"
#include "topk/scores.cuh"

constexpr u32 MAX_FILTERED = 1 << 30;  // so that a signed count of scores never wraps
constexpr u32 PREFETCHED_ROUNDS = 2;

struct alignas(8) Candidate {
  float score;
  int position;
};

// An ordered source in shared memory.
struct CandidateList {
  static constexpr int BATCH = 2;
  const Candidate* entries;
  u32 size;

  INLINE float score(u32 index) const { return entries[index].score; }
  INLINE int position(u32 index) const { return entries[index].position; }
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for_each_score(*this, visit);
  }
};

// A held source. A run is twice an odd number, which keeps the runs of neighbouring lanes in different banks.
struct HeldList : CandidateList {
  static constexpr u32 MAX_SIZE = THREADS * (CHUNKS * CHUNK - 2);
  u32 run;

  INLINE explicit HeldList(CandidateList list)
      : CandidateList(list), run((size + 2 * THREADS - 1) / LAYER * CHUNK + CHUNK - 2) {}

  INLINE void load(Run& scores) const {
    const int first = threadIdx.x * run, count = min(static_cast<int>(size) - first, static_cast<int>(run));
#pragma unroll
    for (int i = 0; i < CHUNKS * CHUNK; i += 2) {
      if (i > 0 && i % CHUNK == 0 && i >= run) break;
      float4 pair = {not_a_number(), 0.0f, not_a_number(), 0.0f};
      asm volatile("{\n.reg .pred held;\nsetp.lt.s32 held, %5, %6;\n@held ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];\n}"
                   : "+f"(pair.x), "=f"(pair.y), "+f"(pair.z), "=f"(pair.w)
                   : "r"(shared_address(entries + first + i)), "r"(i), "r"(count)
                   : "memory");
      scores[i] = pair.x, scores[i + 1] = pair.z;
    }
  }
};

struct Chunk {
  static constexpr int VECTORS = CHUNK / PER_VECTOR;
  uint4 vectors[VECTORS];

  INLINE float operator[](int index) const { return unpack(&vectors[index / PER_VECTOR].x, index % PER_VECTOR); }

  // Loads the vectors that begin among the next `left` scores.
  INLINE void load(const Score* source, int left) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      asm volatile(
          "{\n.reg .pred inside;\nsetp.gt.s32 inside, %5, %6;\n"
          "@inside ld.global.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
          : "+r"(vectors[i].x), "+r"(vectors[i].y), "+r"(vectors[i].z), "+r"(vectors[i].w)
          : "l"(source + i * PER_VECTOR), "r"(left), "r"(i * PER_VECTOR)
          : "memory");
    }
  }

  INLINE void load_singly(const Window& part, u32 index) {
    u32* words = &vectors[0].x;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      const bool is_inside = index + i >= part.begin && index + i < part.end;
      const Score score = is_inside ? part.base[index + i] : 0;
      if (sizeof(Score) == 4) {
        words[i] = __float_as_uint(score);
      } else {
        words[i / 2] = i % 2 ? words[i / 2] | static_cast<u32>(score) << 16 : static_cast<u32>(score);
      }
    }
  }

  // Bit i says whether score i exceeds `bound`, which is not -0. A NaN difference has a clear sign.
  INLINE u32 above(float bound) const {
    u32 mask = 0;
#pragma unroll
    for (int i = CHUNK - 1; i >= 0; --i) mask = __funnelshift_l(__float_as_uint(bound - (*this)[i]), mask, 1);
    return mask;
  }

  INLINE void append(u32 mask, u32 address, u32 position) const {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      const u32 bit = mask & 1 << i;
      asm volatile("{\n.reg .pred kept;\nsetp.ne.u32 kept, %1, 0;\n@kept st.shared.v2.b32 [%0], {%2, %3};\n}"
                   :
                   : "r"(address), "r"(bit), "r"(__float_as_uint((*this)[i])), "r"(position + i)
                   : "memory");
      address += bit ? 8 : 0;
    }
  }
};

struct FilterStorage {
  uint2 warp_counts[2][WARPS];
};

// A thread takes `LAYERS` chunks in a round.
template <int LAYERS>
struct Filter {
  static constexpr u32 ROUND = LAYER * LAYERS;
  Window part;
  u32 first_loaded, end_loaded;  // the bounds of vector loads
  Chunk chunks[LAYERS] = {};

  INLINE explicit Filter(const Window& part) : part(part) {
    first_loaded = part.is_ragged ? part.begin : 0;
    end_loaded = (part.is_ragged ? part.end : part.end + PER_VECTOR - 1) / PER_VECTOR * PER_VECTOR;
  }

  INLINE u32 first_round() const { return part.begin / CHUNK * CHUNK; }
  INLINE static u32 index_of(u32 round, int chunk) { return round + chunk * LAYER + threadIdx.x * CHUNK; }

  INLINE void load(u32 round, bool has_first_chunk) {
    const Score* const source = part.base + index_of(round, 0);
    const int left = end_loaded - index_of(round, 0);
#pragma unroll
    for (int i = 0; i < LAYERS; ++i) {
      chunks[i].load(source + i * LAYER, i > 0 || has_first_chunk ? left - i * static_cast<int>(LAYER) : 0);
    }
  }

  INLINE void start() { load(first_round(), index_of(first_round(), 0) >= first_loaded); }

  INLINE void prefetch(u32 first, u32 rounds) const {
    const u32 end = min(first + rounds * ROUND, part.end / CHUNK * CHUNK);
    if (first < end && threadIdx.x == 0) {
      memory::prefetch_bulk(part.base + first, (end - first) * static_cast<u32>(sizeof(Score)));
    }
  }

  // Asks L2 for the rounds after the first. Any sooner, and the sample would queue behind them.
  INLINE void look_ahead() const { prefetch(first_round() + ROUND, PREFETCHED_ROUNDS); }

  // Gives each chunk its slot in the list, counting on from `size`, and returns the new size.
  INLINE static u32 place(uint2 (&warp_counts)[WARPS], const u32 (&masks)[CHUNKS], u32 size, u32 (&slots)[CHUNKS]) {
    // A byte for each chunk. Only the last lane's inclusive sum can overflow, and subtraction undoes that.
    const u32 counts = __popc(masks[0]) + (__popc(masks[1]) << 8) + (__popc(masks[2]) << 16) + (__popc(masks[3]) << 24);
    const u32 lower = warp::inclusive_sum_predicated(counts) - counts;
    const uint2 wide = {__byte_perm(lower, 0, 0x4140), __byte_perm(lower, 0, 0x4342)};
    const WarpSums sums = block::sum_over_warps(
        warp_counts, {wide.x + __byte_perm(counts, 0, 0x4140), wide.y + __byte_perm(counts, 0, 0x4342)});
#pragma unroll
    for (int i = 0; i < LAYERS; ++i) {
      const u32 before = i < 2 ? sums.before.x + wide.x : sums.before.y + wide.y;
      const u32 total = i < 2 ? sums.total.x : sums.total.y;
      slots[i] = size + (i % 2 ? before >> 16 : before & 0xffff);
      size += i % 2 ? total >> 16 : total & 0xffff;
    }
    return size;
  }

  // Returns the list's size, which is over `capacity` if it gave up. A score equal to the floor that comes after k
  // other candidates cannot be picked, so it may be left out; that keeps the list short when most scores tie.
  INLINE u32 run(FilterStorage& storage, int floor, u32 k, Candidate* list, u32 capacity) {
    u32 size = 0, side = 0;
    for (u32 round = first_round(); round < part.end; round += ROUND) {
      const bool keeps_ties = size < k, is_last = round + ROUND >= part.end;
      const float bound = score_of(floor - keeps_ties);
      u32 masks[CHUNKS] = {}, slots[CHUNKS];
      if (UNLIKELY(part.is_ragged)) load_ends(round);
      Chunk current[LAYERS];
#pragma unroll
      for (int i = 0; i < LAYERS; ++i) current[i] = chunks[i];
      load(round + ROUND, true);
#pragma unroll
      for (int i = 0; i < LAYERS; ++i) masks[i] = current[i].above(bound);
      if (UNLIKELY(round < part.begin || round + ROUND > part.end)) {
#pragma unroll
        for (int i = 0; i < LAYERS; ++i) {
          const u32 index = index_of(round, i);
          masks[i] &= ~__funnelshift_lc(0, ~0u, max(part.end, index) - index);
          if (i == 0) masks[i] &= ~0u << (max(part.begin, index) - index);
        }
      }
      u32 grown = place(storage.warp_counts[side ^= 1], masks, size, slots);
      if (UNLIKELY(keeps_ties && grown > (is_last ? capacity : capacity / 2))) {
#pragma unroll
        for (int i = 0; i < LAYERS; ++i) {
          if (slots[i] >= k) masks[i] &= current[i].above(score_of(floor));
        }
        grown = place(storage.warp_counts[side ^= 1], masks, size, slots);
      }
      size = grown;
      if (UNLIKELY(size > capacity)) break;
#pragma unroll
      for (int i = 0; i < LAYERS; ++i) {
        current[i].append(masks[i], shared_address(list + slots[i]), part.position_of_base + index_of(round, i));
      }
      prefetch(round + (1 + PREFETCHED_ROUNDS) * ROUND, 1);
    }
    if (threadIdx.x == 0 && size < capacity) list[size].score = not_a_number();  // pairs off an odd one
    __syncthreads();
    return size;
  }

  INLINE void load_ends(u32 round) {
#pragma unroll
    for (int i = 0; i < LAYERS; ++i) {
      const u32 index = index_of(round, i);
      if (index < part.end && (index < part.begin || index + CHUNK > part.end)) chunks[i].load_singly(part, index);
    }
  }
};
