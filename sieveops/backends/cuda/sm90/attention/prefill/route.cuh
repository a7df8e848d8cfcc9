// Deals items, which are rows or groups of rows, between a prefill kernel and the one that reads each row's keys
// directly.
#pragma once
#include "include/block.cuh"

constexpr int THREADS = 1024;

// The microseconds that a block takes over one task.
struct TimeModel {
  float fixed, per_key, least;

  INLINE float of(float keys) const { return fmaxf(fixed + per_key * keys, least); }
};

// For one task of an item. `fast` is infinite for an item that the prefill kernel cannot take.
struct Costs {
  float fast, direct;
};

struct Routes {
  int* fast;    // the list of items for the prefill kernel
  int* direct;  // the list of the others' rows
  int items, rows_each;
  int rows;  // those past the last whole item go the direct way
  int fast_tasks_each, direct_tasks_each;
  int blocks;  // of either kernel
};

struct Load {
  float tasks = 0, microseconds = 0;

  INLINE void add(int count, float each) { tasks += count, microseconds += count * each; }
  INLINE float time(int blocks) const { return tasks ? ceilf(tasks / blocks) * microseconds / tasks : 0; }
};

INLINE Load total_of(const Load& own) {
  __shared__ float slots[2][THREADS / 32];
  Load total;
  block::inclusive_sum(slots[0], own.tasks, total.tasks);
  block::inclusive_sum(slots[1], own.microseconds, total.microseconds);
  __syncthreads();
  return total;
}

// A whole block calls it. The two kernels run one after the other, each in whole waves, so a few items are not worth a
// launch of their own. `overhead` is what else the prefill kernel would cost.
template <class CostsOf>
INLINE void deal(const Routes& routes, float overhead, CostsOf costs_of) {
  const auto gains = [&](Costs costs) {
    return costs.fast * routes.fast_tasks_each < costs.direct * routes.direct_tasks_each;
  };
  Load fast, rest, all;
  for (int item = threadIdx.x; item < routes.items; item += THREADS) {
    const Costs costs = costs_of(item);
    all.add(routes.direct_tasks_each, costs.direct);
    if (gains(costs)) fast.add(routes.fast_tasks_each, costs.fast);
    else rest.add(routes.direct_tasks_each, costs.direct);
  }
  const float divided = overhead + total_of(fast).time(routes.blocks) + total_of(rest).time(routes.blocks);
  const bool pays = divided < total_of(all).time(routes.blocks);

  __shared__ u32 slots[THREADS / 32];
  int num_fast = 0;
  for (int first = 0; first < routes.items; first += THREADS) {
    const int item = first + threadIdx.x;
    const bool is_fast = pays && item < routes.items && gains(costs_of(item));
    const u32 in_warp = warp::inclusive_sum<u32>(is_fast);
    const block::Sums<u32> sums = block::sum_over_warps(slots, in_warp);
    const int fast_before = num_fast + sums.before + in_warp - is_fast;
    if (is_fast) routes.fast[1 + fast_before] = item;
    for (int i = 0; i < routes.rows_each && !is_fast && item < routes.items; ++i)
      routes.direct[1 + (item - fast_before) * routes.rows_each + i] = item * routes.rows_each + i;
    num_fast += sums.total;
    __syncthreads();
  }
  const int row = routes.items * routes.rows_each + threadIdx.x, taken = num_fast * routes.rows_each;
  if (row < routes.rows) routes.direct[1 + row - taken] = row;
  if (threadIdx.x == 0) routes.fast[0] = num_fast, routes.direct[0] = routes.rows - taken;
}
