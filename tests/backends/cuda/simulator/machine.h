// The simulated GPU's state. A warp's 32 lanes run an instruction together, but each has its own place in the program.
#pragma once
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <sstream>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using Name = std::string;

constexpr u32 ALL_LANES = ~0u;
constexpr u8 POISON = 0xff;            // NaN in every float type
constexpr u32 RESERVED_SHARED = 1024;  // the driver's, at the start of a block's shared memory
constexpr int RANK_SHIFT = 24;         // a shared address begins with its block's rank in the cluster

#define FOR_LANES(lane, lanes) \
  for (u32 rest_ = (lanes), lane; rest_ && (lane = std::countr_zero(rest_), true); rest_ &= rest_ - 1)

struct Fault {
  std::string message;
  int place = -1;  // in the program
};

template <class... Parts>
[[noreturn]] void fault(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw Fault{text.str()};
}

// Such as ld.global.v4.f32, cut at its dots.
struct Opcode {
  std::vector<Name> parts;

  bool has(const Name& part) const { return std::ranges::count(parts, part); }
  bool is(const Name& first) const { return parts[0] == first; }
  const Name& type(int from_end = 0) const { return parts[parts.size() - 1 - from_end]; }
  u32 bits(int from_end = 0) const { return std::stoi(type(from_end).substr(1)); }
  u32 vector_size() const { return has("v8") ? 8 : has("v4") ? 4 : has("v2") ? 2 : 1; }
  bool mentions(const Name& start) const {
    return std::ranges::any_of(parts, [&](const Name& part) { return part.starts_with(start); });
  }
};

// Registers or constants, with an address's offset or a branch's target.
struct Operand {
  std::vector<int> slots;
  i64 offset;
};

struct Warp;
using Operands = std::vector<Operand>;
// Runs an instruction in some lanes, and returns those that must try it again. An empty one is an unknown opcode.
using Run = std::function<u32(Warp&, const Operands&, u32 lanes)>;

// Asynchronous work, which ends as late as it may.
struct Pending {
  std::function<void()> finish;
  bool ends_group = false, signals = false;
};
using Queue = std::deque<Pending>;

// What is known of 16 bytes of shared memory.
struct Chunk {
  u32 readers = 0;       // asynchronous ones that have not finished
  u32 stored_after = 0;  // the block's count of proxy fences at the last ordinary store
};

struct NamedBarrier {
  u32 arrived = 0, votes = 0, last_votes = 0, generation = 0;
};

struct Block {
  u32 index[3], rank, live_warps, proxy_fences = 1;
  std::vector<u8> shared;
  std::vector<Chunk> chunks;
  NamedBarrier barriers[16];
};

struct Allocation {
  u64 start;
  bool is_settled;  // the previous kernel waited for it and only read it, so it may be read early
  bool is_read = false, is_written = false;
};

struct Launch {
  u32 grid[3], threads, cluster, shared_bytes;
  u64 params;
  std::map<u64, Allocation> allocations;  // by where each ends
  const u64* constants;
  std::vector<Block> blocks;  // of the cluster that is running
  std::vector<Warp> warps;
  std::vector<u64> register_file;
  std::vector<Pending> in_flight;  // work that signals an mbarrier, and may end in any order
};

struct Warp {
  Launch* launch;
  Block* block;
  u32 index, alive;
  u64* registers;
  std::vector<u8> local;
  std::map<int, u32> lanes_at;  // by place in the program
  bool has_waited_for_inputs = false, is_at_barrier = false;
  u32 barrier_generation = 0, cluster_arrivals = 0;
  Queue copies[32], bulk_stores[32], matrix_work;

  u64* values(int slot) const {
    return slot >= 0 ? registers + 32 * slot : const_cast<u64*>(launch->constants) + 32 * ~slot;
  }
  u64* values(const Operand& operand, int part = 0) const { return values(operand.slots[part]); }
  u64 address(const Operand& operand, u32 lane) const { return values(operand)[lane] + operand.offset; }
  // The lanes of `mask` that have yet to reach an instruction that `lanes` are at.
  u32 missing(u32 lanes, u32 mask = ALL_LANES) const { return mask & alive & ~lanes; }
};

inline const Run NOTHING = [](Warp&, const Operands&, u32) { return 0u; };

// An instruction that each lane runs on its own, and that never waits.
template <class Body>
Run each_lane(Body body) {
  return [=](Warp& warp, const Operands& operands, u32 lanes) {
    FOR_LANES(lane, lanes) body(warp, operands, lane);
    return 0u;
  };
}

// One that waits for the whole warp.
template <class Body>
Run whole_warp(Body body) {
  return [=](Warp& warp, const Operands& operands, u32 lanes) {
    if (warp.missing(lanes)) return lanes;
    body(warp, operands);
    return 0u;
  };
}

// Finishes all but the last `kept` groups.
inline void finish_groups(Queue& queue, u64 kept) {
  for (u64 groups = std::ranges::count(queue, true, &Pending::ends_group); groups > kept; queue.pop_front()) {
    if (queue.front().finish) queue.front().finish();
    groups -= queue.front().ends_group;
  }
}
