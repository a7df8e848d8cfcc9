// The blocks of a cluster, and stores into each other's shared memory.
#pragma once
#include "include/mbarrier.cuh"

namespace cluster {

// This block's, within its cluster.
INLINE u32 rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// This cluster's, within the grid.
INLINE u32 index() {
  u32 index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// The two halves of a barrier over all the cluster's threads. It orders no memory but what `mbarrier::fence_init` has.
INLINE void arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
INLINE void wait() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }

// The same place in the shared memory of another block.
INLINE u32 address_in(u32 rank, const void* place) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(place)), "r"(rank));
  return mapped;
}

// Stores into a block's shared memory, and counts the bytes on that block's barrier. That needs no fence, so an
// exchange costs one trip rather than a cluster barrier's round trip.
#define SEND(TYPE, OPERANDS, ...)                                                                    \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." TYPE " [%0], " OPERANDS \
               ", [%1];" ::"r"(address_in(rank, place)),                                             \
               "r"(address_in(rank, &barrier)), __VA_ARGS__                                          \
               : "memory")

INLINE void send(const void* place, u32 value, const mbarrier::Barrier& barrier, u32 rank) {
  SEND("b32", "%2", "r"(value));
}

INLINE void send(const void* place, u64 value, const mbarrier::Barrier& barrier, u32 rank) {
  SEND("b64", "%2", "l"(value));
}

INLINE void send(const void* place, uint4 value, const mbarrier::Barrier& barrier, u32 rank) {
  SEND("v4.b32", "{%2, %3, %4, %5}", "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

INLINE void send(const void* place, float4 value, const mbarrier::Barrier& barrier, u32 rank) {
  SEND("v4.f32", "{%2, %3, %4, %5}", "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w));
}

#undef SEND

}  // namespace cluster
