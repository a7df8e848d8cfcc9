// Microscaled keys have too many scales to fold into scores and weights. So each record lands at the start of its row,
// and the value warps widen it there a few tiles before they sum it. From then on it is a 16-bit key.
#pragma once
#include "sm90/attention/few_heads/shared.cuh"
#include "sm90/attention/widening.cuh"

// How many tiles lie widened while the value warps sum one: enough to cover a score warp's time over a tile.
enum : int { TILES_AHEAD = 2, KEYS_PER_WIDENER = TILE / VALUE_WARPS };
static_assert(TILES_AHEAD < SPLIT_STAGES, "the producers could not fill the stage that the value warps wait for");

// A lane takes a run of each of the warp's keys.
template <bool FP4>
INLINE void widen_keys(const u8* stage, u32 seen, int slice) {
  const u32 lane = lane_index(), first_key = slice * KEYS_PER_WIDENER;
  Run<FP4> runs[KEYS_PER_WIDENER];
#pragma unroll
  for (int i = 0; i < KEYS_PER_WIDENER; ++i) {
    const u8* const record = stage + (first_key + i) * ROW_BYTES;
    runs[i].read(record + Run<FP4>::codes_byte(lane), record + Run<FP4>::scale_byte(lane));
  }
  __syncwarp();
  const bool second_first = lane & 4;
  const auto address_of = [&](u32 chunk) {
    return shared_address(stage) + place_in_stage(first_key + chunk / 2, lane * 32 + (chunk % 2 ^ second_first) * 16);
  };
  u32 lacking_chunks = 0;
#pragma unroll
  for (int i = 0; i < KEYS_PER_WIDENER; ++i)
    if (runs[i].write(address_of(2 * i), second_first, seen >> first_key >> i & 1)) lacking_chunks |= 3 << 2 * i;
  make_up_for(Run<FP4>::lacking(), lacking_chunks, address_of);
}

// A value warp's place among the block's tiles, whatever rows they belong to.
struct Widener {
  PipelineState pipeline;
  bool is_done = false;

  INLINE void widen_next(Shared& shared, int slice) {
    if (!MICROSCALED || is_done) return;
    const Landing& landing = shared.landings()[pipeline.stage];
    StageBarriers& barriers = shared.barriers[pipeline.stage];
    mbarrier::wait(landing.landed, pipeline.parity);
    const u32 contents = __shfl_sync(FULL_WARP, landing.contents, 0);
    is_done = contents == Landing::NO_MORE_TILES;
    if (is_done) return;
    if (contents == Landing::FP4_RECORDS) widen_keys<true>(shared.tiles[pipeline.stage], barriers.seen, slice);
    else widen_keys<false>(shared.tiles[pipeline.stage], barriers.seen, slice);
    mbarrier::arrive(barriers.full);
    pipeline.advance();
  }
};
