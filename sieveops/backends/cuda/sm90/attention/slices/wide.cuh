// How a team of eight warps, which is a whole block, copies and scores a tile.
//
// A warp scores half of the keys in a quarter of the dimensions: 16 of each segment's. All the warps then add the
// quarters up in the same order, so they keep the same softmax with no further exchange.
#pragma once
#include "sm90/attention/slices/tiles.cuh"

constexpr int QUARTERS = 4;
static_assert(TEAMS == 1 && HEADS == 16 && SEGMENT_DIM == QUARTERS * 16 && SLICES == QUARTERS * KEY_STEPS);

struct Team {
  struct Memory {
    float4 dots[QUARTERS][TILE / 8][32];
  };

  u32 query[SEGMENTS][4];

  // They pass through the stage that is filled second.
  INLINE static u32 queries(Memory&, Workspace& workspace) { return shared_address(workspace.stages[1]); }
  INLINE static void sync() { __syncthreads(); }

  INLINE void take_queries(u32 queries, int slice) {
#pragma unroll
    for (int i = 0; i < SEGMENTS; ++i)
      matrix::load(query[i], square_at(queries, 0, i * SEGMENT_DIM, slice % QUARTERS * 2));
    sync();
  }

  INLINE static void copy_tile(const u8* record, u32 stage, int slice) {
    const int key = slice * (TILE / SLICES) + lane_index() / 8, chunk = lane_index() % 8;
    const u8* const from = record_of(record, key);
#pragma unroll
    for (int dim = 0; dim < KEY_DIM; dim += SEGMENT_DIM)
      copy::async(stage + place_in_rows(key, dim, chunk), from + chunk * 16 + 2 * dim, from);
  }

  INLINE void score(Memory& memory, u32 keys, int slice, Scores& scores) const {
    const int quarter = slice % QUARTERS, step = slice / QUARTERS, lane = lane_index();
    float own[8] = {};
#pragma unroll
    for (int i = 0; i < SEGMENTS; ++i) {
      u32 words[4];
      matrix::load(words, key_square_at(keys, step, i * SEGMENT_DIM, quarter * 2));
      multiply_squares(own, query[i], words);
    }
    memory.dots[quarter][2 * step][lane] = {own[0], own[1], own[2], own[3]};
    memory.dots[quarter][2 * step + 1][lane] = {own[4], own[5], own[6], own[7]};
    sync();
#pragma unroll
    for (int i = 0; i < QUARTERS * TILE / 8; ++i) {
      const float4 dots = memory.dots[i % QUARTERS][i / QUARTERS][lane];
      float* const sums = scores[0] + i / QUARTERS * 4;
      sums[0] += dots.x, sums[1] += dots.y, sums[2] += dots.z, sums[3] += dots.w;
    }
  }
};
