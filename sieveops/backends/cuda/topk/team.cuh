// The blocks of a cluster that share one row, and how they write to each other. A remote store that counts its bytes
// on the receiver's barrier needs no fence, so an exchange costs one trip rather than a cluster barrier's round trip.
#pragma once
#include "include/async.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int MAX_TEAM = 16;
static_assert(WARPS <= 32, "a lane stands for each warp");

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// The first `size` blocks of the cluster. They own consecutive parts of the row, in rank order.
struct Team {
  int rank, size;
  int warp;    // this one, within its block
  u32 parity;  // of the current round of exchanges
};

INLINE void send(const void* destination, const u64* barrier, int rank, u32 word) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   address_in_block(shared_address(destination), rank)),
               "r"(word), "r"(address_in_block(shared_address(barrier), rank))
               : "memory");
}

INLINE void send(const void* destination, const u64* barrier, int rank, u64 word) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                   address_in_block(shared_address(destination), rank)),
               "l"(word), "r"(address_in_block(shared_address(barrier), rank))
               : "memory");
}

INLINE void send(const void* destination, const u64* barrier, int rank, uint4 words) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   address_in_block(shared_address(destination), rank)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w),
               "r"(address_in_block(shared_address(barrier), rank))
               : "memory");
}

// Waits until `bytes` have been sent to this block. Thread 0 must be among the callers.
INLINE void receive(const Team& team, const u64* barrier, u32 bytes) {
  if (threadIdx.x == 0) barrier_arrive_expecting(shared_address(barrier), bytes);
  barrier_wait(shared_address(barrier), team.parity);
}

INLINE float not_a_number() { return __int_as_float(0x7fffffff); }

// One predicated add, where the compiler would select and add.
INLINE void count_if(u32& count, bool condition) {
  asm("{\n.reg .pred met;\nsetp.ne.u32 met, %1, 0;\n@met add.u32 %0, %0, 1;\n}"
      : "+r"(count)
      : "r"(static_cast<u32>(condition)));
}

// Few lanes come at once, so this keeps the compiler from pooling their requests as it would for an add.
INLINE u32 take_ticket(u32& counter) { return atomicInc(&counter, ~0u >> 1); }

INLINE u32 highest_bit(u32 mask) { return 31 - __clz(mask); }

// A value that all lanes share, in a form that the compiler keeps once for the warp and never works out anew.
INLINE int uniform(int value) { return __reduce_max_sync(FULL_WARP, value); }

INLINE u32 warp_sum(u32 value) { return __reduce_add_sync(FULL_WARP, value); }

// The sum over this lane and the lower ones.
INLINE u32 warp_scan(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    asm volatile(
        "{\n.reg .pred inside;\n.reg .b32 lower;\n"
        "shfl.sync.up.b32 lower|inside, %0, %1, 0, -1;\n"
        "@inside add.u32 %0, %0, lower;\n}"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

struct WarpSums {
  uint2 before, total;
};

// Adds up a pair of counts from each warp's last lane. A block barrier must lie between two uses of `slots`.
INLINE WarpSums sum_over_warps(uint2 (&slots)[WARPS], uint2 counts) {
  const int lane = lane_index(), warp = threadIdx.x / 32;
  if (lane == 31) slots[warp] = counts;
  __syncthreads();
  const uint2 other = lane < WARPS ? slots[lane] : make_uint2(0, 0);
  return {{warp_sum(lane < warp ? other.x : 0), warp_sum(lane < warp ? other.y : 0)},
          {warp_sum(other.x), warp_sum(other.y)}};
}
