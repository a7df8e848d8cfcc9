// store with a norm, a rotation or the Hadamard transform. A team covers the cache's whole row, so the lanes past a
// rope-free input write the zeros of its rope.
#include "portable/steps.cuh"
#include "portable/write.cuh"

struct Params {
  Vectors vectors;
  Steps steps;
  CacheView cache;
  const void* slots;
  int slots_are_int64;
};

// The same view, in which the compiler sees the layout.
INLINE CacheView with_known_layout(CacheView cache) {
  cache.values.type = VALUES_TYPE, cache.values.count = VALUES_COUNT;
  cache.rope.type = ROPE_TYPE, cache.rope.count = ROPE_COUNT;
  cache.scales.type = SCALES_TYPE, cache.scales.count = SCALES_COUNT;
  cache.padding.type = PADDING_TYPE, cache.padding.count = PADDING_COUNT;
  cache.group = GROUP, cache.write_group = WRITE_GROUP, cache.rule.is_power_of_two = IS_POWER_OF_TWO;
  return cache;
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void transform_and_store(const __grid_constant__ Params params) {
  const Team team(params.vectors);
  const CacheView cache = with_known_layout(params.cache);
  memory::prefetch(static_cast<const int*>(params.slots) + (team.row << params.slots_are_int64));
  for_each_transformed(
      params.vectors, params.steps, team,
      [&](int) { return load_destination(cache, params.slots, params.slots_are_int64, team.row); },
      [&](int head, const Floats& chunk, Destination to) {
        write_chunk(cache, to, team.column, chunk, team.has(head));
      });
}
