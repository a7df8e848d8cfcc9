// A row's queries and the plain keys that it picks. A block takes one row.
//
// In shared memory both lie in slabs: 64 channels of some rows, in wgmma's 128-byte swizzle. Channels past the width,
// heads past the last and ignored picks are zeros.
#pragma once
#include "include/copy.cuh"
#include "include/registers.cuh"
#include "include/warp.cuh"
#include "include/wgmma.cuh"

constexpr int TILE = 64;  // keys, or heads
constexpr int SLAB_ROW_BYTES = 128, SLAB_BYTES = TILE * SLAB_ROW_BYTES;
constexpr int STEPS = 4;  // of 16, across a slab or down a tile

using wgmma::swizzled;

// A slab as an operand whose K is its channels.
INLINE u64 across_channels(u32 slab, int step) {
  return wgmma::descriptor(slab, 0, 8 * SLAB_ROW_BYTES, wgmma::Swizzle::bytes128) + 2 * step;
}

// Which of a tile's rows and columns a thread's sum `at` belongs to.
INLINE int row_of_sum(int at) { return threadIdx.x / 32 % 4 * 16 + lane_index() / 4 + at / 2 % 2 * 8; }
INLINE int column_of_sum(int at) { return at / 4 * 8 + lane_index() % 4 * 2 + at % 2; }

// Strides of q and the keys are in bytes, and multiples of 16.
struct Picked {
  const u8* q;
  i64 row_stride, head_stride;
  const u8* keys;
  const int* indices;
  i64 index_stride;
  u32 key_stride;
  int heads, row_bytes, width, num_keys;

  // With `indices` at the block's row, which the functions below expect.
  INLINE Picked of_block() const {
    Picked own = *this;
    registers::pin_global(own.indices += blockIdx.x * index_stride);
    return own;
  }

  INLINE u32 pick_at(u32 column) const { return column < width ? indices[column] : ~0u; }
  INLINE bool names_key(u32 pick) const { return pick < num_keys; }

  INLINE void copy_of_key(u32 destination, u32 pick, u32 byte) const {
    copy::async(destination, keys + byte + u64{pick} * key_stride, names_key(pick) && byte < row_bytes);
  }

  // All the block's threads copy `slabs` slabs of HEADS heads.
  template <int HEADS>
  INLINE void copy_queries(u32 destination, int slabs) const {
    for (int at = threadIdx.x; at < slabs * HEADS * 8; at += blockDim.x) {
      const int chunk = at % 8, head = at / 8 % HEADS, byte = at / 8 / HEADS * SLAB_ROW_BYTES + 16 * chunk;
      const u8* source = q + blockIdx.x * row_stride + head * head_stride + byte;
      copy::async(destination + swizzled(at / 8, chunk), source, head < heads && byte < row_bytes);
    }
  }

  // How many tiles lie before the trailing padding. It synchronises the block.
  template <int WARPS>
  INLINE int count_tiles(int (&of_warp)[WARPS]) const {
    int tiles = 0;
#pragma unroll 4
    for (u32 column = threadIdx.x; column < width; column += 32 * WARPS) {
      if (names_key(pick_at(column))) tiles = column / TILE + 1;
    }
    tiles = __reduce_max_sync(FULL_WARP, tiles);
    if (lane_index() == 0) of_warp[threadIdx.x / 32] = tiles;
    __syncthreads();
    return __reduce_max_sync(FULL_WARP, of_warp[lane_index() % WARPS]);
  }
};
