// Brings a shortlist into shared memory in position order, with no sort: a candidate's place is the number of bits
// before its own in a bitmap of the listed positions.
#pragma once
#include "include/registers.cuh"
#include "topk/filter.cuh"

// The bitmap lies where the list will, so a row that is longer than it covers takes several windows.
struct alignas(8) BitmapWord {
  u32 bits, before;
};

constexpr int HELD = HeldList::MAX_SIZE / THREADS;  // candidates, by a thread
constexpr int TOGETHER = 6;                         // of those, with no branch between them
constexpr u32 WINDOW = (HELD - 1) * THREADS * 32;
constexpr u32 NOWHERE = ~0u;
static_assert(HELD % TOGETHER == 0 && HELD % 2 == 0);

// A thread's share of an unordered list.
struct HeldCandidates {
  u32 scores[HELD], positions[HELD], places[HELD];
  u32 count;

  // Visits at least the indices at which any thread has a candidate. The others' positions and places are NOWHERE.
  template <class Visit>
  INLINE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (i % TOGETHER == 0 && i * THREADS >= count) break;
      visit(i);
    }
  }

  INLINE HeldCandidates(const Candidate* list, u32 count) : count(count) {
    const int left = count - threadIdx.x;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      positions[i] = places[i] = NOWHERE;
      asm volatile("{\n.reg .pred held;\nsetp.gt.s32 held, %3, %4;\n@held ld.global.v2.u32 {%0, %1}, [%2];\n}"
                   : "=r"(scores[i]), "+r"(positions[i])
                   : "l"(list + threadIdx.x + i * THREADS), "r"(left), "r"(i * THREADS)
                   : "memory");
    }
  }
};

// Places the candidates of one window after `size` others, and returns the new size.
INLINE u32 place_window(HeldCandidates& held, BitmapWord* bitmap, u32 (&warp_counts)[WARPS], u32 first, u32 span,
                        u32 size) {
  const u32 run = ceil_div<u32>(span, 32 * THREADS) | 1;  // odd, which keeps lanes in different banks
  BitmapWord* const own = bitmap + threadIdx.x * run;
#pragma unroll 4
  for (u32 i = 0; i < run; ++i) own[i] = {};
  __syncthreads();
  // A candidate outside the window adds no bit to a word of its thread's, which costs less than a branch.
  const auto word_of = [&](u32 offset) { return offset < span ? bitmap + offset / 32 : own; };
  held.for_each([&](int i) {
    const u32 offset = held.positions[i] - first;
    atomicOr(&word_of(offset)->bits, static_cast<u32>(offset < span) << offset % 32);
  });
  __syncthreads();
  u32 count = 0;
#pragma unroll 4
  for (u32 i = 0; i < run; ++i) count += __popc(own[i].bits);
  const u32 through = warp::inclusive_sum_predicated(count);
  const block::Sums<u32> sums = block::sum_over_warps(warp_counts, through);
  u32 before = size + sums.before + through - count;
#pragma unroll 4
  for (u32 i = 0; i < run; ++i) own[i].before = before, before += __popc(own[i].bits);
  __syncthreads();
  held.for_each([&](int i) {
    const u32 offset = held.positions[i] - first;
    const BitmapWord word = *word_of(offset);
    u32 place = word.before + __popc(word.bits & ~(~0u << offset % 32));
    registers::pin(place);
    if (offset < span) held.places[i] = place;
  });
  __syncthreads();
  return size + sums.total;
}

// Returns the ordered list's size: `count`, unless bad bounds have listed a position twice or past the row's length.
// A block barrier must follow.
INLINE u32 order_list(const void* unordered, u32 count, u32 length, Candidate* list, u32 (&warp_counts)[WARPS]) {
  HeldCandidates held(static_cast<const Candidate*>(unordered), count);
  u32 size = 0;
#pragma unroll 1
  for (u32 first = 0; first < length; first += WINDOW)
    size =
        place_window(held, reinterpret_cast<BitmapWord*>(list), warp_counts, first, min(length - first, WINDOW), size);
  held.for_each([&](int i) {
    if (held.places[i] != NOWHERE) reinterpret_cast<uint2*>(list)[held.places[i]] = {held.scores[i], held.positions[i]};
  });
  if (threadIdx.x == 0 && size % 2) list[size].score = not_a_number();  // `HeldList` loads pairs
  return size;
}
