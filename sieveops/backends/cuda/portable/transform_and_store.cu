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

extern "C" __global__ __launch_bounds__(LARGEST_TEAM) void transform_and_store(const __grid_constant__ Params params) {
  static_assert(AT_ONCE == 1);
  const Team team(params.vectors);
  if constexpr (PREFETCHES)
    memory::prefetch(static_cast<const int*>(params.slots) + (team.row << params.slots_are_int64));
  Chunks chunks;
  Destination destination;
  load_transformed<true>(params.vectors, params.steps, team, chunks, [&] {
    destination = load_destination(params.cache, params.slots, params.slots_are_int64, team.row);
  });
  write_chunk(params.cache, destination, team.column, chunks[0], team.has(0));
}
