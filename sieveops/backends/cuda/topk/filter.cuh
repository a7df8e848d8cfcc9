// Streams a block's part of a row through registers and lists, in position order, the scores from a floor up.
//
// In each round a thread holds up to four chunks of 8 adjacent scores. One scan over the block places them all.
#pragma once
#include "topk/scores.cuh"

constexpr int CHUNK = 8;
constexpr int CHUNKS = 4;
constexpr u32 LAYER = THREADS * CHUNK;  // one chunk from each thread
constexpr u32 ROUND = LAYER * CHUNKS;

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
  INLINE void for_each(Visit visit) const { for_each_score(*this, visit); }
};

struct Chunk {
  static constexpr int VECTORS = CHUNK / PER_VECTOR;
  uint4 vectors[VECTORS];

  INLINE float operator[](int index) const { return unpack(&vectors[index / PER_VECTOR].x, index % PER_VECTOR); }

  // Loads the vectors that lie wholly in [first, end).
  INLINE void load(const Score* base, u32 index, u32 first, u32 end) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const u32 at = index + i * PER_VECTOR;
      if (at >= first && at + PER_VECTOR <= end) vectors[i] = *reinterpret_cast<const uint4*>(base + index + i * PER_VECTOR);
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
      asm volatile(
          "{\n.reg .pred kept;\nsetp.ne.u32 kept, %1, 0;\n"
          "@kept st.shared.v2.b32 [%0], {%2, %3};\n@kept add.u32 %0, %0, 8;\n}"
          : "+r"(address)
          : "r"(mask & 1 << i), "r"(__float_as_uint((*this)[i])), "r"(position + i)
          : "memory");
    }
  }
};

struct FilterStorage {
  uint2 warp_counts[2][WARPS];
};

struct Filter {
  const Window& part;
  u32 first_loaded, end_loaded;  // the bounds of vector loads
  Chunk chunks[CHUNKS] = {};

  // Starts the first round's loads.
  INLINE explicit Filter(const Window& part) : part(part) {
    first_loaded = part.is_ragged ? part.begin : 0;
    end_loaded = part.is_ragged ? part.end : part.end + PER_VECTOR - 1;
    restart();
  }

  INLINE u32 first_round() const { return part.begin / CHUNK * CHUNK; }
  INLINE static u32 index_of(u32 round, int chunk) { return round + chunk * LAYER + threadIdx.x * CHUNK; }

  INLINE void restart() {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) chunks[i].load(part.base, index_of(first_round(), i), first_loaded, end_loaded);
    prefetch(first_round() + ROUND);
  }

  INLINE void prefetch(u32 round) const {
#if PREFETCH
    const u32 first = round + warp_index() * (ROUND / WARPS), end = min(first + ROUND / WARPS, part.end / CHUNK * CHUNK);
    if (first < end && lane_index() == 0) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(part.base + first),
                   "r"((end - first) * static_cast<u32>(sizeof(Score))));
    }
#endif
  }

  // Gives each chunk its slot in the list, counting on from `size`, and returns the new size.
  INLINE static u32 place(uint2 (&warp_counts)[WARPS], const u32 (&masks)[CHUNKS], u32 size, u32 (&slots)[CHUNKS]) {
    // A byte for each chunk. Only the last lane's inclusive sum can overflow, and subtraction undoes that.
    const u32 counts = __popc(masks[0]) + (__popc(masks[1]) << 8) + (__popc(masks[2]) << 16) + (__popc(masks[3]) << 24);
    const u32 lower = warp_scan(counts) - counts;
    const uint2 wide = {__byte_perm(lower, 0, 0x4140), __byte_perm(lower, 0, 0x4342)};
    const WarpSums sums =
        sum_over_warps(warp_counts, {wide.x + __byte_perm(counts, 0, 0x4140), wide.y + __byte_perm(counts, 0, 0x4342)});
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      const u32 before = i < 2 ? sums.before.x + wide.x : sums.before.y + wide.y, total = i < 2 ? sums.total.x : sums.total.y;
      slots[i] = size + (i % 2 ? before >> 16 : before & 0xffff);
      size += i % 2 ? total >> 16 : total & 0xffff;
    }
    return size;
  }

  // Returns the list's size, which is over `capacity` if it gave up. A score equal to the floor that comes after k
  // other candidates cannot be picked, so it may be left out; that keeps the list short when most scores tie.
  INLINE u32 run(FilterStorage& storage, int floor, u32 k, Candidate* list, u32 capacity) {
    u32 size = 0, turn = 0;
    for (u32 round = first_round(); round < part.end; round += ROUND) {
      const bool keeps_ties = size < k, is_last = round + ROUND >= part.end;
      const float bound = score_of(floor - keeps_ties);
      u32 masks[CHUNKS] = {}, slots[CHUNKS];
      if (UNLIKELY(part.is_ragged)) load_ends(round);
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        if (round + i * LAYER >= part.end) break;
        const u32 index = index_of(round, i);
        masks[i] = chunks[i].above(bound) & ~__funnelshift_lc(0, ~0u, max(part.end, index) - index);
        if (i == 0) masks[i] &= ~0u << (max(part.begin, index) - index);
      }
      u32 grown = place(storage.warp_counts[turn ^= 1], masks, size, slots);
      if (UNLIKELY(keeps_ties && grown > (is_last ? capacity : capacity / 2))) {
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i) {
          if (slots[i] >= k) masks[i] &= chunks[i].above(score_of(floor));
        }
        grown = place(storage.warp_counts[turn ^= 1], masks, size, slots);
      }
      size = grown;
      if (UNLIKELY(size > capacity)) break;
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        if (round + i * LAYER >= part.end) break;
        const u32 index = index_of(round, i);
        chunks[i].append(masks[i], shared_address(list + slots[i]), part.position_of_base + index);
        if (!is_last) chunks[i].load(part.base, index + ROUND, 0, end_loaded);
      }
      if (!is_last) prefetch(round + 2 * ROUND);
    }
    __syncthreads();
    return size;
  }

  INLINE void load_ends(u32 round) {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      const u32 index = index_of(round, i);
      if (index < part.end && (index < part.begin || index + CHUNK > part.end)) chunks[i].load_singly(part, index);
    }
  }
};
