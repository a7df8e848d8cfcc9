// merge_topk: the best k of each row's candidates, which come in any order, in ascending position order.
//
// A block takes a row and keeps its scores in shared memory as ordered keys. Histograms narrow down the k-th key and,
// if that splits a tie, the last tied position. The picks are then ranked by position, a few bits at a time, in a
// bitmap. A few passes over the keys bound it; how the positions are spread makes no difference.
#include "include/block.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int PER_THREAD = 4;
constexpr u32 CELLS = PER_THREAD * THREADS;  // bins of a histogram, words of the bitmap, and picks ranked at once
constexpr int CELL_BITS = THREADS == 1024 ? 12 : 11, WORD_BITS = 5;
constexpr int LOADS_AT_ONCE = 4;
constexpr u32 NONE = 0, HIGHEST_PRECEDENCE = 0x80000000u;
static_assert(CELLS == 1 << CELL_BITS);

struct Params {
  const int* positions;
  const float* scores;
  int* out;
  float* out_scores;
  i64 part_stride, row_stride, score_part_stride, score_row_stride, out_stride, out_scores_stride;
  u32 count;                                 // parts times width
  u32 kept;                                  // how many keys fit in shared memory; a multiple of 4
  u32 width, width_multiplier, width_shift;  // index / width is index * multiplier >> shift
  u32 k;
  int in_quads;  // whether each 4 candidates are adjacent and aligned to 16 bytes
};

struct Storage {
  alignas(16) u32 cells[CELLS];
  alignas(16) u32 marks_before[CELLS];
  u32 listed[CELLS];
  u32 warp_totals[WARPS];
  u32 below_lowest_key, highest_key, highest_position, num_listed;
  u32 crossing_bin, crossing_count, crossing_wanted;
};
static_assert(sizeof(Storage) <= STORAGE_BYTES);

extern __shared__ uint4 shared[];
INLINE Storage& storage() { return *reinterpret_cast<Storage*>(shared); }
INLINE uint4* kept_keys() { return shared + STORAGE_BYTES / 16; }
INLINE uint4& own_cells(u32* cells) { return reinterpret_cast<uint4*>(cells)[threadIdx.x]; }

INLINE int bit_length(u32 value) { return 32 - __clz(value); }

// Orders as the scores do, with both zeros alike.
INLINE u32 key_of(int position, float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return position >= 0 && score > -infinity() ? bits ^ (static_cast<int>(bits) >> 31 | 0x80000000u) : NONE;
}

// The lower a position, the higher its precedence. It is never NONE.
INLINE u32 precedence_of(int position) { return HIGHEST_PRECEDENCE - position; }

struct Row {
  const Params& params;
  const int* first_position = params.positions + blockIdx.x * params.row_stride;
  const float* first_score = params.scores + blockIdx.x * params.score_row_stride;

  template <class Element>
  INLINE const Element& at(const Element* row, i64 part_stride, u32 index) const {
    const u32 part = static_cast<u64>(index) * params.width_multiplier >> params.width_shift;
    return row[part * part_stride + (index - part * params.width)];
  }
  INLINE const int& position(u32 index) const { return at(first_position, params.part_stride, index); }
  INLINE const float& score(u32 index) const { return at(first_score, params.score_part_stride, index); }

  // Fills the kept keys, and the bounds in `storage`.
  INLINE void read() const {
    u32 below_lowest = NONE - 1, highest = NONE;
    int highest_position = 0;
    const auto note = [&](int position, float score) {
      const u32 key = key_of(position, score);
      below_lowest = min(below_lowest, key - 1);
      highest = max(highest, key);
      highest_position = max(highest_position, position);
      return key;
    };
    const u32 quads = params.in_quads ? params.count / 4 : 0;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < quads; first += LOADS_AT_ONCE * THREADS) {
      int4 positions[LOADS_AT_ONCE];
      float4 scores[LOADS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < LOADS_AT_ONCE; ++i) {
        const u32 index = 4 * min(first + i * THREADS, quads - 1);  // no branch between the loads
        positions[i] = reinterpret_cast<const int4&>(position(index));
        scores[i] = reinterpret_cast<const float4&>(score(index));
      }
#pragma unroll
      for (int i = 0; i < LOADS_AT_ONCE; ++i) {
        const u32 quad = first + i * THREADS;
        if (quad >= quads) break;
        const uint4 keys = {note(positions[i].x, scores[i].x), note(positions[i].y, scores[i].y),
                            note(positions[i].z, scores[i].z), note(positions[i].w, scores[i].w)};
        if (quad < params.kept / 4) kept_keys()[quad] = keys;
      }
    }
#pragma unroll 1
    for (u32 index = 4 * quads + threadIdx.x; index < max(params.count, params.kept); index += THREADS) {
      const u32 key = index < params.count ? note(position(index), score(index)) : NONE;
      if (index < params.kept) reinterpret_cast<u32*>(kept_keys())[index] = key;
    }
    atomicMin(&storage().below_lowest_key, below_lowest);
    atomicMax(&storage().highest_key, highest);
    atomicMax(&storage().highest_position, static_cast<u32>(highest_position));
    __syncthreads();
  }

  // Calls `visit(key, index)`, also for some keys that are NONE. A rare pass is not unrolled, to keep the code small.
  template <bool IS_RARE, class Visit>
  INLINE void for_each(Visit visit) const {
#pragma unroll 1
    for (u32 quad = threadIdx.x; !IS_RARE && quad < params.kept / 4; quad += THREADS) {
      const uint4 keys = kept_keys()[quad];
#pragma unroll
      for (int i = 0; i < 4; ++i) visit((&keys.x)[i], 4 * quad + i);
    }
#pragma unroll 1
    for (u32 index = (IS_RARE ? 0 : params.kept) + threadIdx.x; index < params.count; index += THREADS) {
      const bool is_kept = IS_RARE && index < params.kept;
      visit(is_kept ? reinterpret_cast<u32*>(kept_keys())[index] : key_of(position(index), score(index)), index);
    }
  }
};

// Another barrier must lie between two calls.
INLINE block::Sums<u32> sum_over_threads(u32 value) {
  const u32 through = warp::inclusive_sum(value);
  const auto [before_warp, total] = block::sum_over_warps(storage().warp_totals, through);
  return {before_warp + through - value, total};
}

// The values from `lowest` up are taken, `count` in all. If `ties` is not 0, only so many of those equal to it are.
struct Cutoff {
  u32 lowest, ties, count;
};

// Takes the `most` highest of the `value_of(key, index)` that lie in [low, high].
template <bool IS_RARE, class ValueOf>
INLINE Cutoff find_cutoff(const Row& row, u32 low, u32 high, u32 most, ValueOf value_of) {
#pragma unroll 1
  for (u32 wanted = most;;) {
    const int shift = max(bit_length(high - low) - CELL_BITS, 0);
    own_cells(storage().cells) = {};
    __syncthreads();
    row.for_each<IS_RARE>([&](u32 key, u32 index) {
      const u32 depth = high - value_of(key, index);
      if (depth <= high - low) atomicAdd(storage().cells + (depth >> shift), 1);
    });
    __syncthreads();
    const uint4 counts = own_cells(storage().cells);
    auto [before, total] = sum_over_threads(counts.x + counts.y + counts.z + counts.w);
    if (total <= wanted) return {low, 0, total};  // only in the first round
#pragma unroll
    for (int i = 0; i < PER_THREAD; before += (&counts.x)[i++]) {
      if (before < wanted && wanted <= before + (&counts.x)[i]) {
        storage().crossing_bin = PER_THREAD * threadIdx.x + i;
        storage().crossing_count = (&counts.x)[i];
        storage().crossing_wanted = wanted - before;
      }
    }
    __syncthreads();
    wanted = storage().crossing_wanted;
    high -= storage().crossing_bin << shift;
    low = high - min(high - low, (1u << shift) - 1);
    if (storage().crossing_count == wanted) return {low, 0, most};
    if (shift == 0) return {low, wanted, most};
  }
}

// Each position's rank among the block's distinct ones; -1 stands for none. A round ranks the positions' leading bits
// in a bitmap. There are at most CELLS ranks, so the next round has room for a rank and 5 more bits.
INLINE void rank_positions(const int (&positions)[PER_THREAD], u32 (&ranks)[PER_THREAD]) {
  int shift = ceil_div(max(bit_length(storage().highest_position) - CELL_BITS - WORD_BITS, 0), WORD_BITS) * WORD_BITS;
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) ranks[i] = positions[i] >> shift >> WORD_BITS;
#pragma unroll 1
  for (; shift >= 0; shift -= WORD_BITS) {
    own_cells(storage().cells) = {};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (positions[i] >= 0) atomicOr(storage().cells + ranks[i], 1u << (positions[i] >> shift & 31));
    }
    __syncthreads();
    const uint4 marks = own_cells(storage().cells);
    const u32 one = __popc(marks.x), two = one + __popc(marks.y), three = two + __popc(marks.z);
    const u32 before = sum_over_threads(three + __popc(marks.w)).before;
    own_cells(storage().marks_before) = {before, before + one, before + two, before + three};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 lower = (1u << (positions[i] >> shift & 31)) - 1;
      if (positions[i] >= 0) ranks[i] = storage().marks_before[ranks[i]] + __popc(storage().cells[ranks[i]] & lower);
    }
    __syncthreads();
  }
}

// Lists the kept keys from `lowest` up. A thread has at most 64 of them.
INLINE void list_kept_from(u32 lowest, u32 quads) {
  u64 picked = 0;
#pragma unroll 1
  for (u32 quad = threadIdx.x, bit = 0; quad < quads; quad += THREADS, bit += 4) {
    const uint4 keys = kept_keys()[quad];
    const u64 four = (keys.x >= lowest) | (keys.y >= lowest) << 1 | (keys.z >= lowest) << 2 | (keys.w >= lowest) << 3;
    picked |= four << bit;
  }
#pragma unroll 1
  for (u32 entry = sum_over_threads(__popcll(picked)).before; picked; picked &= picked - 1) {
    const u32 bit = __ffsll(picked) - 1;
    storage().listed[entry++] = 4 * (bit / 4 * THREADS + threadIdx.x) + bit % 4;
  }
}

// Writes the `count` listed candidates in position order, from column `first`.
INLINE void write_listed(const Row& row, u32 first, u32 count) {
  int positions[PER_THREAD];
  float scores[PER_THREAD];
  u32 ranks[PER_THREAD];
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const u32 entry = threadIdx.x + i * THREADS;
    positions[i] = entry < count ? row.position(storage().listed[entry]) : -1;
    scores[i] = entry < count ? row.score(storage().listed[entry]) : 0.0f;
  }
  rank_positions(positions, ranks);
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    if (positions[i] < 0) continue;
    row.params.out[blockIdx.x * row.params.out_stride + first + ranks[i]] = positions[i];
    row.params.out_scores[blockIdx.x * row.params.out_scores_stride + first + ranks[i]] = scores[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    merge_topk(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) {
    storage().below_lowest_key = NONE - 1;
    storage().highest_key = storage().highest_position = 0;
  }
  __syncthreads();
  wait_for_inputs();
  allow_next_kernel();

  const Row row = {params};
  row.read();
  const u32 low = max(storage().below_lowest_key + 1, NONE + 1), high = max(storage().highest_key, low);
  const Cutoff cutoff = find_cutoff<false>(row, low, high, params.k, [](u32 key, u32) { return key; });
  const u32 least_precedence = precedence_of(storage().highest_position);
  u32 last_tie = NONE;
  if (cutoff.ties) {
    const auto if_tied = [&](u32 key, u32 index) {
      return key == cutoff.lowest ? precedence_of(row.position(index)) : NONE;
    };
    last_tie = find_cutoff<true>(row, least_precedence, HIGHEST_PRECEDENCE, cutoff.ties, if_tied).lowest;
  }
  const auto if_picked = [&](u32 key, u32 index) {
    const u32 precedence = key >= cutoff.lowest ? precedence_of(row.position(index)) : NONE;
    return key > cutoff.lowest || precedence >= last_tie ? precedence : NONE;
  };

  // More than CELLS picks go in batches, lowest positions first.
#pragma unroll 1
  for (u32 written = 0, first = HIGHEST_PRECEDENCE; written < cutoff.count; written += CELLS) {
    const u32 room = min(cutoff.count - written, CELLS);
    const bool is_batched = cutoff.count > CELLS;
    const u32 last = is_batched ? find_cutoff<true>(row, least_precedence, first, room, if_picked).lowest : NONE + 1;
    const bool is_rare = is_batched || cutoff.ties || params.count > params.kept;
    if (threadIdx.x == 0) storage().num_listed = is_rare ? 0 : room;
    __syncthreads();
    if (is_rare) {
      row.for_each<true>([&](u32 key, u32 index) {
        const u32 entry = if_picked(key, index) - last <= first - last ? atomicAdd(&storage().num_listed, 1) : room;
        if (entry < room) storage().listed[entry] = index;  // more picks come only if positions repeat
      });
    } else {
      list_kept_from(cutoff.lowest, params.kept / 4);
    }
    __syncthreads();
    write_listed(row, written, min(storage().num_listed, room));
    first = max(last - 1, least_precedence);
  }
#pragma unroll 1
  for (u32 column = cutoff.count + threadIdx.x; column < params.k; column += THREADS) {
    params.out[blockIdx.x * params.out_stride + column] = -1;
    params.out_scores[blockIdx.x * params.out_scores_stride + column] = -infinity();
  }
}
