// find_columns: lists a group's union, each row's columns, and which slot is which column.
//
// A block takes a group. It marks the picks in a bitmap of keys, part after part, whose running count gives each key
// its slot. It then marks the slots in a mask for each row, whose running count gives each pick its column. So picks
// may come in any order, and a repeated one only counts up. Bound by the latency of those steps.
#include "include/block.cuh"
#include "sm90/backward/problem.cuh"

constexpr int THREADS = 1024;
constexpr int LOADS = 8;  // in flight in each thread

// Words of bits, and for each the count of the bits before it.
struct RankedBits {
  u32* words;
  u16* ranks;

  INLINE bool mark(u32 bit) const { return atomicOr(&words[bit / 32], 1u << bit % 32) >> bit % 32 & 1; }
  INLINE u32 rank(u32 bit) const { return ranks[bit / 32] + __popc(words[bit / 32] & ~(~0u << bit % 32)); }

  INLINE void clear(int count) const {
    for (int word = threadIdx.x; word < count; word += THREADS) words[word] = 0;
  }

  // For the whole block, between barriers of its own. Returns the total.
  INLINE u32 count_up(int count) const {
    __shared__ u32 scan[THREADS / 32];
    const int share = ceil_div(count, THREADS) | 1;  // odd, to spread over the banks
    const int begin = threadIdx.x * share, end = min(begin + share, count);
    __syncthreads();
    u32 bits = 0;
    for (int word = begin; word < end; ++word) bits += __popc(words[word]);
    const u32 through_lane = warp::inclusive_sum(bits);
    const auto [before_warp, total] = block::sum_over_warps(scan, through_lane);
    bits = before_warp + through_lane - bits;
    for (int word = begin; word < end; bits += __popc(words[word++])) ranks[word] = bits;
    __syncthreads();
    return total;
  }
};

// The threads that share a row. None has over 32 picks.
struct Team {
  int size, member, row_in_group, row, picks;

  INLINE explicit Team(const Params& params)
      : size(THREADS >> params.row_shift),
        member(threadIdx.x & size - 1),
        row_in_group((threadIdx.x << params.row_shift) / THREADS),
        row((blockIdx.x << params.row_shift) + row_in_group),
        picks(row >= params.rows ? 0
              : params.counts    ? min(params.counts[row], params.width)
                                 : params.width) {}

  // Calls `visit(key, bit, tag)` for this thread's picks whose bits lie in the window. `tag` tells them apart.
  template <class Visit>
  INLINE void for_each_pick(const Params& params, u32 first_word, Visit visit) const {
    const int* const indices = params.indices + row * params.index_stride;
    const u32 parts = params.parts;
    for (int first = member, tag = 1; first < picks; first += LOADS * size, tag <<= LOADS) {
      u32 keys[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) keys[i] = first + i * size < picks ? indices[first + i * size] : -1;
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const u32 key = keys[i];
        const u32 bit = (parts == 1 ? key : key % parts * params.part_words * 32 + key / parts) - first_word * 32;
        if (key < params.num_keys && bit < params.window_words * 32) visit(key, bit, static_cast<u32>(tag) << i);
      }
    }
  }
};

// Writes the keys of a window of the bitmap, and the bounds of the parts that begin in it.
INLINE void list_union(const Params& params, const RankedBits& bitmap, u32 first_word, int words, u32 first_slot) {
  int* const keys = params.scratch.union_keys + blockIdx.x * params.slots;
  for (int word = threadIdx.x; word < words; word += THREADS) {
    const u32 part = (first_word + word) / params.part_words, in_part = first_word + word - part * params.part_words;
    u32 slot = first_slot + bitmap.ranks[word];
    if (in_part == 0) params.scratch.bounds[blockIdx.x * (params.parts + 1) + part] = slot;
    for (u32 bits = bitmap.words[word]; bits; bits &= bits - 1)
      keys[slot++] = (in_part * 32 + __ffs(bits) - 1) * params.parts + part;
  }
}

INLINE void write_places(const Params& params, const RankedBits& masks, int mask_bits, int slots) {
  u32* const places = params.scratch.places + (blockIdx.x * (params.slots / SPAN) << params.row_shift);
  for (int place = threadIdx.x; place < ceil_div(slots, SPAN) << params.row_shift; place += THREADS) {
    const int span = place >> params.row_shift, row_bit = (place - (span << params.row_shift)) * mask_bits;
    const u32 bit = row_bit + span * SPAN;
    places[place] = (masks.words[bit / 32] >> bit % 32 & 0xffff) | (masks.rank(bit) - masks.rank(row_bit)) << SPAN;
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void find_columns(const __grid_constant__ Params params) {
  extern __shared__ u32 memory[];
  const int row_words = params.slots / 32 + 1, mask_words = (row_words << params.row_shift) + 1;
  u16* const ranks = reinterpret_cast<u16*>(memory + mask_words + params.window_words);
  const RankedBits masks = {memory, ranks}, bitmap = {memory + mask_words, ranks + mask_words};
  masks.clear(mask_words);
  wait_for_inputs();
  allow_next_kernel();

  const Team team(params);
  const u32 row_bit = team.row_in_group * row_words * 32;
  int* const row_keys = params.scratch.row_keys + team.row * params.columns;
  float* const repeats = params.scratch.repeats + team.row * params.columns;
  for (int column = team.member; column < team.picks; column += team.size) repeats[column] = 1.0f;

  u32 slots = 0;
  for (u32 first_word = 0, end = params.parts * params.part_words; first_word < end;
       first_word += params.window_words) {
    const int words = min(end - first_word, params.window_words);
    bitmap.clear(words);
    __syncthreads();
    team.for_each_pick(params, first_word, [&](u32, u32 bit, u32) { bitmap.mark(bit); });
    const u32 found = bitmap.count_up(words);
    list_union(params, bitmap, first_word, words, slots);

    u32 repeated = 0;
    team.for_each_pick(params, first_word, [&](u32, u32 bit, u32 tag) {
      if (masks.mark(row_bit + slots + bitmap.rank(bit))) repeated |= tag;
    });
    masks.count_up(mask_words);
    team.for_each_pick(params, first_word, [&](u32 key, u32 bit, u32 tag) {
      const u32 column = masks.rank(row_bit + slots + bitmap.rank(bit)) - masks.rank(row_bit);
      if (repeated & tag) atomicAdd(&repeats[column], 1.0f);
      else row_keys[column] = key;
    });
    slots += found;
    __syncthreads();
  }

  write_places(params, masks, row_words * 32, slots);
  if (threadIdx.x == 0) params.scratch.bounds[blockIdx.x * (params.parts + 1) + params.parts] = slots;
  if (team.row >= params.rows) return;
  const int columns = masks.rank(row_bit + row_words * 32) - masks.rank(row_bit),
            tiles = max(ceil_div(columns, TILE), 1);
  if (team.member == 0) params.scratch.row_tiles[team.row] = tiles;
  for (int column = columns + team.member; column < tiles * TILE; column += team.size)
    row_keys[column] = -1, repeats[column] = 0.0f;
}
