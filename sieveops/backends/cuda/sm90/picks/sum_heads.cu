// `indexer_scores` and `attention_target`: for each pick, the sum over heads of a function of its dot.
//
// Keys are the rows of the product and heads its columns, so that a thread adds up most of a key's heads by itself.
// The queries stay in shared memory. Warpgroups take every WARPGROUPS-th tile, and each warp brings in its own 16 keys
// of it, a slab at a time, through a ring of its own. So after the queries have come, no barrier is needed.
//
// OPERAND, IS_TARGET, HEAD_TILES, WARPGROUPS and STAGES are macros.
#include "include/matrix.cuh"
#include "sm90/picks/picked.cuh"

constexpr int WARPS = 4 * WARPGROUPS, HEADS = TILE * HEAD_TILES;
constexpr int STAGE_BYTES = 16 * SLAB_ROW_BYTES;

struct Params {
  Picked picked;
  const float* by_head;  // a target's lse, or the scores' weights
  i64 by_head_stride;
  float* out;
  i64 out_stride;
  float scale_log2;
};

// The queries' slabs follow it.
struct alignas(1024) Storage {
  u8 rings[WARPS][STAGES * STAGE_BYTES];
  int tiles[WARPS];
};

// Copies a warp's keys, slab after slab and tile after tile. A copy takes four keys' 128 bytes.
class KeyLoader {
 public:
  INLINE KeyLoader(const Picked& picked, int tiles) : picked(picked), end(tiles * TILE) {
    column = threadIdx.x / 32 * 16 + lane_index() / 8;
    look_ahead();
    next_tile();
  }

  // Always commits a group, so that the count of groups in flight is fixed.
  INLINE void fill(u32 stage) {
    if (column - 16 * WARPS < end) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int chunk = lane_index() % 8;
        picked.copy_of_key(stage + swizzled(4 * i + lane_index() / 8, chunk), keys[i], byte + 16 * chunk);
      }
      if ((byte += SLAB_ROW_BYTES) >= picked.row_bytes) next_tile();
    }
    copy::commit();
  }

 private:
  INLINE void look_ahead() {
#pragma unroll
    for (int i = 0; i < 4; ++i) next_keys[i] = picked.pick_at(column + 4 * i);
  }

  INLINE void next_tile() {
#pragma unroll
    for (int i = 0; i < 4; ++i) keys[i] = next_keys[i];
    byte = 0, column += 16 * WARPS;
    look_ahead();
  }

  const Picked& picked;
  u32 column, end;  // `column` is that of `next_keys`
  u32 byte, keys[4], next_keys[4];
};

// A head whose lse is -inf may have any dot.
INLINE float add_term(const Params& params, float sum, float dot, float of_head) {
  if constexpr (IS_TARGET)
    return of_head == -infinity() ? sum : sum + fast_exp2(fmaf(dot, params.scale_log2, -of_head));
  else return fmaf(relu(dot), of_head, sum);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, WARPGROUPS == 1 ? 3 : 1)
    sum_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Storage) == STORAGE_BYTES, "the launcher allots another size");
  Storage& storage = *reinterpret_cast<Storage*>(memory);
  const Picked picked = params.picked.of_block();
  const u32 queries = shared_address(&storage + 1), ring = shared_address(storage.rings[warp_index()]);
  const int slabs = ceil_div(picked.row_bytes, SLAB_ROW_BYTES);
  const float ignored = IS_TARGET ? 0 : -infinity();
  float* out = params.out + blockIdx.x * params.out_stride;

  wait_for_inputs();
  allow_next_kernel();
  picked.copy_queries<HEADS>(queries, slabs);
  float by_head[HEADS / 4];
#pragma unroll
  for (int at = 0; at < HEADS / 4; ++at) {
    const int head = column_of_sum(at / 2 * 4 + at % 2);
    const float* given = params.by_head + blockIdx.x * params.by_head_stride + head;
    if constexpr (IS_TARGET) by_head[at] = head < picked.heads ? *given * LOG2_E : -infinity();
    else by_head[at] = head < picked.heads ? *given : 0;
  }
  const int tiles = picked.count_tiles(storage.tiles);
  KeyLoader loader(picked, tiles);
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) loader.fill(ring + stage * STAGE_BYTES);
  for (u32 column = tiles * TILE + threadIdx.x; column < picked.width; column += 32 * WARPS) out[column] = ignored;
  copy::wait<STAGES - 1>();
  copy::fence_async_proxy();
  __syncthreads();

  int stage = 0;
  for (int tile = warp_index() / 4; tile < tiles; tile += WARPGROUPS) {
    // Of a quad, two lanes each write one of its two keys.
    const u32 column = tile * TILE + row_of_sum(2 * lane_index());
    const u32 pick = picked.pick_at(column);
    float dots[HEAD_TILES][32] = {};
    __builtin_assume(slabs > 0);
    for (int slab = 0; slab < slabs; ++slab) {
      const u32 staged = ring + stage * STAGE_BYTES;
      u32 keys[STEPS][4];
      copy::wait<STAGES - 1>();
      __syncwarp();
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        matrix::load(keys[step], staged + swizzled(lane_index() % 16, 2 * step + lane_index() / 16));
      }
      __syncwarp();  // other lanes refill what this one has read
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int part = 0; part < HEAD_TILES; ++part) {
          const u64 heads = across_channels(queries + (slab * HEAD_TILES + part) * SLAB_BYTES, step);
          wgmma::m64n64k16<OPERAND, true>(dots[part], keys[step], heads);
        }
      }
      wgmma::commit();
      loader.fill(staged);
      stage = stage + 1 < STAGES ? stage + 1 : 0;
      wgmma::wait<0>();
#pragma unroll
      for (int part = 0; part < HEAD_TILES; ++part) registers::fence(dots[part]);
    }

    // An absent head's zeros give NaN against an infinite key.
    if (!IS_TARGET && picked.heads < HEADS) {
#pragma unroll
      for (int at = 0; at < 32; ++at) dots[0][at] = column_of_sum(at) < picked.heads ? dots[0][at] : 0;
    }
    float sums[2] = {};
#pragma unroll
    for (int at = 0; at < 32 * HEAD_TILES; ++at) {
      sums[at / 2 % 2] = add_term(params, sums[at / 2 % 2], dots[at / 32][at % 32], by_head[at / 4 * 2 + at % 2]);
    }
    const float upper = warp::quad_sum(sums[0]), lower = warp::quad_sum(sums[1]);
    if (lane_index() % 4 < 2 && column < picked.width)
      out[column] = !picked.names_key(pick) ? ignored : lane_index() % 2 ? lower : upper;
  }
}
