// Which slots of which groups a block of `key_gradients` takes: of part `blockIdx.z` of the unions, laid end to end,
// the even share `blockIdx.y`.
#pragma once
#include "include/warp.cuh"
#include "sm90/backward/problem.cuh"

constexpr int HEAD_TILES = 3;  // take as long as loading a group's heads

// Some slots of a union. Their tiles begin at a whole span.
struct Slots {
  int group, begin, end;

  INLINE int origin() const { return begin & -SPAN; }
  INLINE bool exist() const { return begin < end; }

  // In tiles.
  INLINE u32 cost() const { return exist() ? HEAD_TILES + ceil_div(end - origin(), TILE) : 0; }
};

INLINE int count_groups(const Params& params) { return (params.rows - 1 >> params.row_shift) + 1; }

INLINE Slots part_of(const Params& params, int group) {
  if (group >= count_groups(params)) return {group};
  const int* const bounds = params.scratch.bounds + group * (params.parts + 1) + blockIdx.z;
  return {group, bounds[0], bounds[1]};
}

struct Cut {
  int group, tile;
};

// Where a share begins. All the lanes of a warp look for it.
INLINE Cut find_cut(const Params& params, u32 share) {
  const auto cost_in_lane = [&](int first) { return part_of(params, first + lane_index()).cost(); };
  u32 total = 0;
#pragma unroll 4
  for (int first = 0; first < count_groups(params); first += 32) total += cost_in_lane(first);
  u32 left = warp::sum(total) * share / gridDim.y;
  int group = 0;
  for (int passed = 32; passed == 32 && group < count_groups(params); group += passed) {
    const u32 cost = cost_in_lane(group);
    const bool is_before = warp::inclusive_sum(cost) <= left;
    passed = warp::sum(is_before), left -= warp::sum(is_before ? cost : 0);
  }
  return {min(group, count_groups(params)), max(static_cast<int>(left) - HEAD_TILES, 0)};
}

// Calls `visit(slots)` for each group of the block's share. The cuts lie in shared memory, as registers are short.
template <class Visit>
INLINE void for_each_group(const Params& params, Cut (&cuts)[2], Visit visit) {
  if (const int warp = warp_index(); warp < 2) {
    const Cut cut = find_cut(params, blockIdx.y + warp);
    if (lane_index() == 0) cuts[warp] = cut;
  }
  __syncthreads();
  const Cut &first = cuts[0], &last = cuts[1];
  // The last group's low keys come first, and then the first one's high keys. So all the blocks pass through the keys
  // in step, and the gradients that they add to stay in L2.
#pragma unroll 1
  for (int turn = 0; turn <= warp::uniform(last.group - first.group); ++turn) {
    Slots slots = part_of(params, warp::uniform(turn == 0 ? last.group : first.group + turn - 1));
    const int origin = slots.origin();
    if (slots.group == first.group) slots.begin = max(slots.begin, origin + first.tile * TILE);
    if (slots.group == last.group) slots.end = min(slots.end, origin + last.tile * TILE);
    slots.begin = warp::uniform(slots.begin), slots.end = warp::uniform(slots.end);
    if (slots.exist()) visit(slots);
  }
}
