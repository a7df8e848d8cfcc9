// find_unions: lists the keys that a group of neighbouring rows picks, each once, with masks that say who picked which.
//
// A block takes a group. It marks the picks in a bitmap of positions, whose running count gives each key its rank, so
// the picks may come in any order. A group is declined if the union is too large to pay, if its rows belong to several
// requests, or if a row repeats a pick, which a mask cannot say. Bound by reading the picks.
#include "include/block.cuh"
#include "sm90/attention/key_source.cuh"
#include "sm90/attention/prefill/groups.cuh"
#include "sm90/attention/prefill/route.cuh"

constexpr int MOST_ROWS = 8;
constexpr int LOADS = 8;  // in flight in each thread

struct UnionParams {
  KeySource source;
  const int* firsts;  // each request's first widened key, or -1; null if the cache is read in place
  int* slots;         // [groups, most_keys]
  u32* masks;         // [groups, most_keys / MASKED_KEYS, MASK_WORDS]
  int* counts;        // [groups]
  Costs* costs;       // [groups]
  TimeModel grouped, direct;
  int head_shift, most_keys;
  int bitmap_words;
};

struct Group {
  RowView views[MOST_ROWS];
  u32 columns[MOST_ROWS];
  u32 picks;
  u32 scan[THREADS / 32];  // 0 for the warps that a smaller block lacks
};

// Calls `visit(position)` for this thread's part of the picks below its row's length.
template <class Visit>
INLINE void for_each_pick(const int* indices, u32 columns, int length, int rows, Visit visit) {
  const u32 step = blockDim.x / rows;
  for (u32 first = threadIdx.x % step; first < columns; first += LOADS * step) {
    u32 positions[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) positions[i] = first + i * step < columns ? indices[first + i * step] : -1;
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (positions[i] < length) visit(positions[i]);
  }
}

// Gives each word of the bitmap the count of the bits before it, unless there are over `most`. Returns their total.
INLINE u32 rank_words(const u32* bitmap, u16* ranks, int words, u32 most, Group& group) {
  const int each = ceil_div<int>(words, blockDim.x) | 1;  // odd, to spread over the banks
  const int first = threadIdx.x * each, end = min(first + each, words);
  u32 own = 0;
  for (int word = first; word < end; ++word) own += __popc(bitmap[word]);
  const u32 in_warp = warp::inclusive_sum(own);
  const block::Sums<u32> sums = block::sum_over_warps(group.scan, in_warp);
  u32 rank = sums.before + in_warp - own;
  for (int word = first; word < end && sums.total <= most; ++word) ranks[word] = rank, rank += __popc(bitmap[word]);
  return sums.total;
}

extern "C" __global__ __launch_bounds__(THREADS) void find_unions(const __grid_constant__ UnionParams params) {
  extern __shared__ u32 pickers[];  // a byte for each key of the union
  __shared__ Group group;
  u32* const bitmap = pickers + params.most_keys / 4;
  u16* const ranks = reinterpret_cast<u16*>(bitmap + params.bitmap_words);
  const KeySource& source = params.source;
  const int rows = GROUP_HEADS >> params.head_shift, own = threadIdx.x / (blockDim.x / rows);
  const int row = blockIdx.x * rows + own;
  wait_for_inputs();
  allow_next_kernel();

  const RowView view = view_row(source.batch, row);
  const u32 columns = columns_of(source, view, row);
  if (threadIdx.x % (blockDim.x / rows) == 0) group.views[own] = view, group.columns[own] = columns;
  if (threadIdx.x == 0) group.picks = 0;
  if (threadIdx.x < THREADS / 32) group.scan[threadIdx.x] = 0;
  __syncthreads();
  RowView longest = view;
  u32 picks = 0;  // a bound, until they are counted
  for (int other = 0; other < rows; ++other) {
    if (other == 0 || group.views[other].length > longest.length) longest = group.views[other];
    picks += min(group.columns[other], group.views[other].length);
  }
  const auto finish = [&](u32 keys, bool is_shared) {
    if (threadIdx.x != 0) return;
    const float direct = params.direct.of(static_cast<float>(picks) / rows);
    const float grouped = params.grouped.of(max(keys + MASKED_KEYS / 2, FEWEST_MASKED_TILES * MASKED_KEYS));
    params.counts[blockIdx.x] = keys;
    params.costs[blockIdx.x] = {is_shared ? grouped : infinity(), direct};
  };
  const int words = ceil_div<u32>(longest.length, 32);
  const int first_key = params.firsts ? params.firsts[longest.pages ? longest.request : 0] : 0;
  const bool is_apart = view.length > 0 && (view.pages != longest.pages || view.start != longest.start);
  if (words > params.bitmap_words || first_key < 0) return finish(0, false);
  for (int word = threadIdx.x; word < params.most_keys / 4 + words; word += blockDim.x) pickers[word] = 0;
  if (__syncthreads_or(is_apart)) return finish(0, false);

  const int* const indices = source.indices + row * source.index_stride;
  u32 count = 0;
  for_each_pick(indices, columns, view.length, rows,
                [&](u32 position) { atomicOr(&bitmap[position / 32], 1u << position % 32), ++count; });
  if ((count = warp::sum(count)) && lane_index() == 0) atomicAdd(&group.picks, count);
  __syncthreads();
  picks = group.picks;
  const u32 keys = rank_words(bitmap, ranks, words, params.most_keys, group);
  if (keys > params.most_keys) return finish(0, false);
  __syncthreads();

  int* const slots = params.slots + static_cast<i64>(blockIdx.x) * params.most_keys;
  u32 repeats = 0;
  for_each_pick(indices, columns, view.length, rows, [&](u32 position) {
    const u32 rank = ranks[position / 32] + __popc(bitmap[position / 32] & ~(~0u << position % 32));
    const Location at = locate(source.batch, view, position);
    const int slot = params.firsts && view.pages ? first_key + position : at.page * source.batch.page_size + at.offset;
    const u32 bit = at.page < 0 ? 0 : 1u << (rank % 4 * 8 + own);
    repeats |= atomicOr(&pickers[rank / 4], bit) & bit;
    slots[rank] = at.page < 0 ? -1 : slot;
  });
  if (__syncthreads_or(repeats)) return finish(0, false);

  u32* const masks = params.masks + static_cast<i64>(blockIdx.x) * (params.most_keys / MASKED_KEYS * MASK_WORDS);
  const int tiles = max(ceil_div<int>(keys, MASKED_KEYS), FEWEST_MASKED_TILES);
  for (int word = threadIdx.x; word < tiles * MASK_WORDS; word += blockDim.x)
    masks[word] = mask_of(reinterpret_cast<const u8*>(pickers), word, params.head_shift);
  finish(keys, true);
}
