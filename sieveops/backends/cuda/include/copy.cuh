// Asynchronous copies from global to shared memory. Addresses are aligned to the size of a copy.
#pragma once
#include "include/common.cuh"

namespace copy {

// Copies 16 bytes past L1. Unless `present`, it reads nothing and writes zeros.
INLINE void async(u32 destination, const void* source, bool present = true) {
  asm volatile(
      "{\n.reg .pred absent;\nsetp.eq.u32 absent, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, absent;\n}" ::"r"(destination),
      "l"(source), "r"(static_cast<u32>(present))
      : "memory");
}

// The same for 4, 8 or 16 bytes, through L1.
template <int BYTES>
INLINE void async_cached(u32 destination, const void* source, bool present = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source), "n"(BYTES),
               "r"(present ? BYTES : 0)
               : "memory");
}

template <int BYTES>
INLINE void async_cached(const void* destination, const void* source, bool present) {
  async_cached<BYTES>(shared_address(destination), source, present);
}

// Reads the first `bytes` of 16, and writes zeros for the rest.
INLINE void async_prefix(u32 destination, const void* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes) : "memory");
}

// Copies 16 bytes, or does nothing.
INLINE void async_if(u32 destination, const void* source, bool wanted) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16;\n}" ::"r"(destination),
      "l"(source), "r"(static_cast<u32>(wanted))
      : "memory");
}

// Copies 16 bytes that are read only once, so L2 drops them first.
INLINE void async_evict_first(u32 destination, const void* source) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "l"(policy)
               : "memory");
}

INLINE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's last PENDING committed groups have landed.
template <int PENDING>
INLINE void wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void commit_and_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The copy engine moves a multiple of 16 bytes and counts them on an mbarrier. There is no cache policy: with one,
// even evict-normal, what many SMs read again comes up to 50% slower.
INLINE void bulk(u32 destination, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// Orders this thread's ordinary shared-memory accesses before later ones by the tensor cores or the copy engine.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace copy
