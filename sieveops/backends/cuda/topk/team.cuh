// The blocks of a cluster that share one row.
#pragma once
#include "include/block.cuh"
#include "include/cluster.cuh"
#include "include/codec.cuh"
#include "include/copy.cuh"
#include "include/memory.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int MAX_TEAM = 16;
static_assert(WARPS <= 32, "a lane stands for each warp");

using WarpSums = block::Sums<uint2>;

// The first `size` blocks of the cluster. They own consecutive parts of the row, in rank order.
struct Team {
  int rank, size;
  int warp;    // this one, within its block
  u32 parity;  // of the current round of exchanges
};

// Waits until `bytes` have been sent to this block. Thread 0 must be among the callers.
INLINE void receive(const Team& team, mbarrier::Barrier& barrier, u32 bytes) {
  if (threadIdx.x == 0) mbarrier::arrive_expecting(barrier, bytes);
  mbarrier::wait(barrier, team.parity);
}

// One predicated add, where the compiler would select and add.
INLINE void count_if(u32& count, bool condition) {
  asm("{\n.reg .pred met;\nsetp.ne.u32 met, %1, 0;\n@met add.u32 %0, %0, 1;\n}"
      : "+r"(count)
      : "r"(static_cast<u32>(condition)));
}

// Few lanes come at once, so this keeps the compiler from pooling their requests as it would for an add.
INLINE u32 take_ticket(u32& counter) { return atomicInc(&counter, ~0u >> 1); }

INLINE u32 highest_bit(u32 mask) { return 31 - __clz(mask); }
