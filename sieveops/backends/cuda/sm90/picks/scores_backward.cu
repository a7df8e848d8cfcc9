// `indexer_scores_backward`, for up to 64 heads of up to 128 channels. A block is one warpgroup.
//
// The dots' gradient is U = grad * weight * [dot > 0]. Then dq = U k, and dk = U^T q. Each product wants its U in
// registers, with its own rows, so a tile's dots are worked out both ways round. That costs less than the atomics that
// add each pick's dk to its key, which bound the kernel.
//
// One `__syncthreads` a tile says that its keys have come, and that the previous tile's stage is free.
// OPERAND and STAGES are macros.
#include "include/memory.cuh"
#include "sm90/picks/picked.cuh"

constexpr int THREADS = 128, SLABS = 2, TILE_BYTES = SLABS * SLAB_BYTES;

struct Params {
  Picked picked;
  const float* weights;
  i64 weight_stride;
  const float* grad_scores;
  i64 grad_score_stride;
  u8* grad_q;  // the three results are contiguous
  float* grad_weights;
  float* grad_keys;
  int is_by_pick;  // `grad_keys` has a row of zeros for each pick, and not for each key
};

struct alignas(1024) Storage {
  u8 queries[TILE_BYTES], keys[STAGES][TILE_BYTES];
  float weights[TILE], grads[STAGES][TILE];
  int tiles[THREADS / 32];
};

// Always commits a group, so that the count of groups in flight is fixed.
INLINE void copy_tile(const Params& params, const Picked& picked, Storage& storage, int tile, int tiles) {
  if (tile < tiles) {
    const int chunk = threadIdx.x % 16;
    const u32 slab = shared_address(storage.keys[tile % STAGES]) + chunk / 8 * SLAB_BYTES;
    u32 keys[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) keys[i] = picked.pick_at(tile * TILE + 8 * i + threadIdx.x / 16);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      picked.copy_of_key(slab + swizzled(8 * i + threadIdx.x / 16, chunk % 8), keys[i], 16 * chunk);
    if (const u32 column = tile * TILE + threadIdx.x; threadIdx.x < TILE) {
      const float* grad = params.grad_scores + blockIdx.x * params.grad_score_stride + column;
      copy::async_cached<4>(&storage.grads[tile % STAGES][threadIdx.x], grad, picked.names_key(picked.pick_at(column)));
    }
  }
  copy::commit();
}

// A tile of keys or of heads, each with its factor of U: a score's gradient, or a head's weight.
struct Side {
  u32 vectors;
  const float* factors;
};

// Adds to the gradient of the rows' vectors, or with ADDS false sets it, and adds to that of their factors.
template <bool ADDS>
INLINE void differentiate(Side rows, Side columns, float (&of_vectors)[64], float (&of_factors)[2]) {
  float dots[32] = {};
  wgmma::fence();
#pragma unroll
  for (int at = 0; at < SLABS * STEPS; ++at) {
    const u32 slab = at / STEPS * SLAB_BYTES;
    wgmma::m64n64k16<OPERAND>(dots, across_channels(rows.vectors + slab, at % STEPS),
                              across_channels(columns.vectors + slab, at % STEPS));
  }
  wgmma::commit();
  wgmma::wait<0>();
  registers::fence(dots);

#pragma unroll
  for (int at = 0; at < 32; ++at) {
    const float factor = columns.factors[column_of_sum(at)];
    of_factors[at / 2 % 2] += factor * relu(dots[at]);
    dots[at] = dots[at] > 0 ? factor * rows.factors[row_of_sum(at)] : 0;
  }
  u32 grads[STEPS][4];
#pragma unroll
  for (int at = 0; at < 16; ++at)
    registers::pin(grads[at / 4][at % 4] = codec::pack<OPERAND>(dots[2 * at], dots[2 * at + 1]));

  const u64 down = wgmma::descriptor(columns.vectors, SLAB_BYTES, 8 * SLAB_ROW_BYTES, wgmma::Swizzle::bytes128);
  wgmma::fence();
  wgmma::m64k16_transposed_b<OPERAND, ADDS>(of_vectors, grads[0], down);
#pragma unroll
  for (int step = 1; step < STEPS; ++step)
    wgmma::m64k16_transposed_b<OPERAND, true>(of_vectors, grads[step], down + step * SLAB_ROW_BYTES);
  wgmma::commit();
  wgmma::wait<0>();
  registers::fence(of_vectors);
}

// Neighbouring lanes trade halves, so that each has four adjacent channels and a quad adds to whole sectors.
INLINE void add_to_keys(const Params& params, const Picked& picked, int tile, const float (&sums)[64]) {
  const int dim = picked.row_bytes / 2;
  const bool is_odd = lane_index() % 2;
#pragma unroll
  for (int half = 0; half < 4; half += 2) {
    const u32 column = tile * TILE + row_of_sum(half);
    const u32 key = picked.pick_at(column);
    float* total = params.grad_keys + (params.is_by_pick ? i64{blockIdx.x} * picked.width + column : key) * dim;
#pragma unroll
    for (int at = half; at < 64; at += 8) {
      const float first = __shfl_xor_sync(FULL_WARP, is_odd ? sums[at] : sums[at + 4], 1);
      const float second = __shfl_xor_sync(FULL_WARP, is_odd ? sums[at + 1] : sums[at + 5], 1);
      const float4 terms =
          is_odd ? float4{first, second, sums[at + 4], sums[at + 5]} : float4{sums[at], sums[at + 1], first, second};
      const int channel = at / 8 * 16 + is_odd * 8 + (lane_index() & 2) * 2;
      memory::add_if(total + channel, terms, picked.names_key(key) && channel < dim);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) scores_backward(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  static_assert(sizeof(Storage) <= STORAGE_BYTES, "the launcher allots less than Storage");
  Storage& storage = *reinterpret_cast<Storage*>(shared_bytes);
  const Picked picked = params.picked.of_block();
  const Side heads = {shared_address(storage.queries), storage.weights};

  wait_for_inputs();
  allow_next_kernel();
  picked.copy_queries<TILE>(heads.vectors, SLABS);
  if (threadIdx.x < TILE) {
    const float* weight = params.weights + blockIdx.x * params.weight_stride + threadIdx.x;
    copy::async_cached<4>(&storage.weights[threadIdx.x], weight, threadIdx.x < picked.heads);
  }
  const int tiles = picked.count_tiles(storage.tiles);
  for (int tile = 0; tile < STAGES - 1; ++tile) copy_tile(params, picked, storage, tile, tiles);

  float grad_q[64] = {}, grad_weights[2] = {};
  for (int tile = 0; tile < tiles; ++tile) {
    copy::wait<STAGES - 2>();
    copy::fence_async_proxy();
    __syncthreads();
    copy_tile(params, picked, storage, tile + STAGES - 1, tiles);
    const Side keys = {shared_address(storage.keys[tile % STAGES]), storage.grads[tile % STAGES]};
    float grad_keys[64], unused[2] = {};
    differentiate<false>(keys, heads, grad_keys, unused);
    add_to_keys(params, picked, tile, grad_keys);
    differentiate<true>(heads, keys, grad_q, grad_weights);
  }
  copy::wait<0>();

#pragma unroll
  for (int half = 0; half < 4; half += 2) {
    const float grad_weight = warp::quad_sum(grad_weights[half / 2]);
    const i64 head = i64{blockIdx.x} * picked.heads + row_of_sum(half);
    if (row_of_sum(half) >= picked.heads) continue;
    if (lane_index() % 4 == 0) params.grad_weights[head] = grad_weight;
#pragma unroll
    for (int at = half; at < 64; at += 4) {
      const int byte = 2 * column_of_sum(at);
      if (byte < picked.row_bytes)
        *reinterpret_cast<u32*>(params.grad_q + head * picked.row_bytes + byte) =
            codec::pack<OPERAND>(grad_q[at], grad_q[at + 1]);
    }
  }
}
