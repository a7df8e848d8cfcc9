// Barriers in shared memory, which count arrivals and the bytes of asynchronous copies.
#pragma once
#include "include/common.cuh"

namespace mbarrier {

using Barrier = u64;

INLINE void init(Barrier& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Makes initialised barriers visible to the copy engine and the cluster; a block or cluster barrier must follow.
INLINE void fence_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

INLINE void arrive_expecting(Barrier& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Arrives once this thread's `copy::async` copies have landed.
INLINE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Keeps the phase open until this thread's `copy::async` copies have landed. It does not count as an arrival.
INLINE void hold_for_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Waits until the phase of this parity is over. On a new barrier, parity 1 passes at once.
INLINE void wait(const Barrier& barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "RETRY:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra RETRY;\n}" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

// A place in a circular pipeline, with the parity of that stage's current phase.
struct PipelineState {
  int stages;
  int stage = 0;
  u32 parity = 0;

  INLINE int previous() const { return stage ? stage - 1 : stages - 1; }
  INLINE void advance(int steps = 1) {
    if ((stage += steps) >= stages) stage -= stages, parity ^= 1;
  }
};

}  // namespace mbarrier
