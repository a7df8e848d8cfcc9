// Divides an index matrix among warps: each takes 128 adjacent columns of one row, 4 to a lane.
#pragma once
#include "include/common.cuh"

constexpr int PER_LANE = 4;
constexpr int TILE_COLUMNS = 32 * PER_LANE;  // as in kernel.py

struct RowTile {
  i64 row;  // the same in a whole warp; it may lie past the last row
  u32 first;

  INLINE u32 column(int i) const { return first + 32 * i; }
};

INLINE RowTile tile_of_warp(u32 width) {
  const u64 warp = static_cast<u64>(blockIdx.x) * (blockDim.x / 32) + warp_index();
  const u32 tiles = ceil_div<u32>(width, TILE_COLUMNS);
  const u64 row = warp / tiles;
  return {static_cast<i64>(row), static_cast<u32>(warp - row * tiles) * TILE_COLUMNS + lane_index()};
}
