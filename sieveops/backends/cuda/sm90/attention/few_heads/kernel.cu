// Sparse attention for 16 heads a block, on mma.sync. Two blocks share an SM.
//
// Four loader warps turn positions into addresses and fetch each key's record with one bulk copy into a ring of
// tiles. Four math warps take 128 dimensions each, so that queries and output stay in registers; they add their
// partial scores through shared memory and each runs the softmax. Bound by the gather from memory in decode.
#include "sm90/attention/merge.cuh"
#include "sm90/attention/few_heads/slices.cuh"
#include "sm90/hopper.cuh"

constexpr int HEADS = 16;
constexpr int WARPS = 4;  // of each kind
constexpr int THREADS = 2 * WARPS * 32;
constexpr int KEYS_PER_LOADER = TILE / WARPS;
constexpr int ROW_BYTES = RECORD_BYTES | 16;  // an odd number of 16 bytes keeps ldmatrix free of bank conflicts
constexpr int MATH_BARRIER = 1;

struct Shared {
  union {
    alignas(128) u8 tiles[STAGES][TILE][ROW_BYTES];
    Partial<HEADS> partial;
  };
  float4 scores[2][WARPS][KEY_GROUPS][32];
  u64 filled[STAGES], drained[STAGES];
  alignas(4) u8 seen[STAGES][WARPS];  // a bit for each of a loader's keys
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE void load_keys(const Params& params, const Work& work, Shared& shared, int loader) {
  // One lookup serves several tiles: each lane takes one key of one of them.
  constexpr int TILES_PER_LOOKUP = 32 / KEYS_PER_LOADER;
  const int own_tile = lane_index() / KEYS_PER_LOADER, key = loader * KEYS_PER_LOADER + lane_index() % KEYS_PER_LOADER;
  const u64 policy = evict_normal_policy();
  Ring<STAGES> ring;
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    u32 column = (first_tile_of(params, work, which) + own_tile * params.splits) * TILE + key;
    int position = position_in_column(source, work.row, column, source.width);
    const RowView view = view_row(source.batch, work.row);
    const u32 columns = columns_of(source, view, work.row);
    for (int left = tiles_of<TILE>(params, work, which, columns); left > 0; left -= TILES_PER_LOOKUP) {
      const int current = column < columns ? position : -1;
      column += TILES_PER_LOOKUP * params.splits * TILE;
      position = position_in_column(source, work.row, column, columns);
      const Location at = locate(source.batch, view, current);
      const u8* record = record_at(source, at);
      const u32 found = __ballot_sync(FULL_WARP, at.page >= 0);
      for (int tile = 0; tile < min(left, TILES_PER_LOOKUP); ++tile, ring.advance()) {
        const u32 filled = shared_address(&shared.filled[ring.stage]), row = shared_address(shared.tiles[ring.stage][key]);
        const u32 seen = found >> (tile * KEYS_PER_LOADER) & ((1 << KEYS_PER_LOADER) - 1);
        const bool copies = tile == own_tile && at.page >= 0;
        barrier_wait(shared_address(&shared.drained[ring.stage]), ring.parity ^ 1);
        if (CACHE == Format::fp8_v4 && copies) {
          const u8* scales = record + v4_scales_offset(source, at);
          copy_async<4>(row + RECORD_BYTES, scales);
          copy_async<4>(row + RECORD_BYTES + 4, scales + 4);
          hold_barrier_for_copies(filled);
        }
        __syncwarp();
        if (lane_index() == 0) {
          shared.seen[ring.stage][loader] = seen;
          barrier_arrive_expecting(filled, __popc(seen) * RECORD_BYTES);
        }
        __syncwarp();
        if (copies) bulk_copy(row, record, RECORD_BYTES, filled, policy);
      }
    }
  }
  if constexpr (CACHE == Format::fp8_v4) copies_commit(), copies_wait<0>();
}

INLINE u32 seen_keys(const Shared& shared, int stage) {
  const u32 bytes = *reinterpret_cast<const u32*>(shared.seen[stage]);
  return KEYS_PER_LOADER == 8 ? bytes : __byte_perm(bytes | bytes >> 4, 0, 0x4420);
}

// The row of an unseen key holds stale bytes, so a seen key stands in for it, with weight 0.
INLINE TileView view_tile(const Shared& shared, int stage, u32 seen) {
  const u32 base = shared_address(shared.tiles[stage]), lane = lane_index();
  TileView tile;
  tile.own_record = base + lane % TILE * ROW_BYTES;
  tile.own_is_seen = seen >> lane & 1;
#pragma unroll
  for (int group = 0; group < KEY_GROUPS; ++group) {
    const int key = group * 8 + lane % 8;
    tile.rows[group] = base + (seen >> key & 1 ? key : __ffs(seen) - 1) * ROW_BYTES + lane / 8 * 16;
  }
  return tile;
}

// Adds in pairs, which gives every warp the same bits.
INLINE void add_across_warps(float4 (&exchange)[WARPS][KEY_GROUPS][32], int warp, float scale, float (&scores)[SCORES]) {
#pragma unroll
  for (int i = 0; i < SCORES; i += 4)
    exchange[warp][i / 4][lane_index()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  named_sync(MATH_BARRIER, WARPS * 32);
#pragma unroll
  for (int i = 0; i < SCORES; i += 4) {
    const auto of = [&](int other) { return exchange[warp ^ other][i / 4][lane_index()]; };
    const float4 a = of(1), b = of(2), c = of(3);
    scores[i] = __fmul_rn((scores[i] + a.x) + (b.x + c.x), scale);
    scores[i + 1] = __fmul_rn((scores[i + 1] + a.y) + (b.y + c.y), scale);
    scores[i + 2] = __fmul_rn((scores[i + 2] + a.z) + (b.z + c.z), scale);
    scores[i + 3] = __fmul_rn((scores[i + 3] + a.w) + (b.w + c.w), scale);
  }
}

template <class Slice>
INLINE void attend(const Params& params, const Work& work, Shared& shared, int warp, Slice slice) {
  PlainSlice<16> rope(params, work, ROPE ? VALUE_DIM + warp * 16 : 0, ROPE_OFFSET + warp * 32);
  int tiles = 0;
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    tiles += tiles_of<TILE>(params, work, which, columns_of(source, view_row(source.batch, work.row), work.row));
  }
  Softmax softmax;
  int exchange = 0;
  for (Ring<STAGES> ring; tiles > 0; --tiles, ring.advance()) {
    barrier_wait(shared_address(&shared.filled[ring.stage]), ring.parity);
    if (const u32 seen = seen_keys(shared, ring.stage)) {
      const TileView tile = view_tile(shared, ring.stage, seen);
      float scores[SCORES] = {}, factors[2];
      if constexpr (ROPE) rope.add_scores(tile, scores);
      slice.add_scores(tile, scores);
      add_across_warps(shared.scores[exchange ^= 1], warp, params.scale_log2, scores);
      if (seen != FULL_WARP >> (32 - TILE)) {
#pragma unroll
        for (int i = 0; i < SCORES; ++i)
          if (!(seen >> key_of_score(i) & 1)) scores[i] = -infinity();
      }
      if (softmax.raise(scores, factors)) slice.rescale(factors);
      softmax.to_weights(scores);
      slice.add_values(tile, scores);
    }
    barrier_arrive(shared_address(&shared.drained[ring.stage]));
  }
  named_sync(MATH_BARRIER, WARPS * 32);
  slice.store(shared.partial.sums);
  if (warp == 0) softmax.summarize(shared.partial.summaries);
}

INLINE void attend_to_own_slice(const Params& params, const Work& work, Shared& shared, int warp) {
  const int dim = warp * 128;
  if constexpr (CACHE == Format::fp8_mla) {
    attend(params, work, shared, warp, ScaledSlice<128>(params, work, dim));
  } else if constexpr (CACHE == Format::fp8_v4) {
    using Scaled = ScaledSlice<64>;
    using Plain = PlainSlice<64>;
    const Scaled first(params, work, dim);
    if (dim + 64 < V4_FP8_DIM)
      attend(params, work, shared, warp, SlicePair<Scaled, Scaled>{first, {params, work, dim + 64}});
    else
      attend(params, work, shared, warp, SlicePair<Scaled, Plain>{first, {params, work, V4_FP8_DIM, V4_FP8_DIM}});
  } else {
    attend(params, work, shared, warp, PlainSlice<128>(params, work, dim, 2 * dim));
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void attention_few_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Work work = work_of_block<HEADS>(params);
  const int warp = warp_index();
  prefetch_inputs<HEADS, THREADS>(params, work);
  if (threadIdx.x < STAGES) {
    barrier_init(shared_address(&shared.filled[threadIdx.x]), WARPS);
    barrier_init(shared_address(&shared.drained[threadIdx.x]), WARPS * 32);
    barrier_init_fence();
  }
  __syncthreads();
  if (warp >= WARPS) {
    shrink_registers<48>();
    wait_for_inputs();
    load_keys(params, work, shared, warp - WARPS);
  } else {
    grow_registers<208>();
    wait_for_inputs();
    allow_next_kernel();
    attend_to_own_slice(params, work, shared, warp);
    merge_and_write(params, work, shared.partial, warp, WARPS);
  }
}
