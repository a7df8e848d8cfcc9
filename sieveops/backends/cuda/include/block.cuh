// Barriers and scans over a block. A scan synchronises the block once, and all its threads call it. Another barrier
// must lie between two scans that use the same `slots`.
#pragma once
#include "include/warp.cuh"

namespace block {

// A named barrier, for whole warps. Name 0 is `__syncthreads`'s.
INLINE void sync(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// As `sync`, and whether any of the threads voted.
INLINE bool sync_or(int name, int threads, bool vote) {
  u32 any;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(any)
               : "r"(name), "r"(threads), "r"(+vote)
               : "memory");
  return any;
}

template <class T>
struct Sums {
  T before, total;
};

// Adds up a count from each warp's last lane: over the lower warps, and over all.
template <int WARPS>
INLINE Sums<u32> sum_over_warps(u32 (&slots)[WARPS], u32 count) {
  const int lane = lane_index(), own = threadIdx.x / 32;
  if (lane == 31) slots[own] = count;
  __syncthreads();
  const u32 other = lane < WARPS ? slots[lane] : 0;
  return {warp::sum(lane < own ? other : 0), warp::sum(other)};
}

// The same for a pair of counts.
template <int WARPS>
INLINE Sums<uint2> sum_over_warps(uint2 (&slots)[WARPS], uint2 counts) {
  const int lane = lane_index(), own = threadIdx.x / 32;
  if (lane == 31) slots[own] = counts;
  __syncthreads();
  const uint2 other = lane < WARPS ? slots[lane] : make_uint2(0, 0);
  return {{warp::sum(lane < own ? other.x : 0), warp::sum(lane < own ? other.y : 0)},
          {warp::sum(other.x), warp::sum(other.y)}};
}

// The sum over this thread and the lower ones, of any type, in a block of a few warps.
template <class T, int WARPS>
INLINE T inclusive_sum(T (&slots)[WARPS], T value, T& total) {
  value = warp::inclusive_sum(value);
  if (lane_index() == 31) slots[threadIdx.x / 32] = value;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    total += slots[other];
    if (other < threadIdx.x / 32) value += slots[other];
  }
  return value;
}

}  // namespace block
