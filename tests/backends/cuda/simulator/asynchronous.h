// mbarriers and asynchronous copies. A copy's destination holds poison from its start to its end.
#pragma once
#include "memory.h"

struct Mbarrier {
  static constexpr u32 VALID = 0x55;
  i64 expected : 16, pending : 16, bytes : 24;
  u64 mark : 7, parity : 1;

  static Mbarrier& at(Warp& warp, u32 address) {
    Mbarrier& barrier = *reinterpret_cast<Mbarrier*>(shared_bytes(warp, address, 8, Access::read));
    if (barrier.mark != VALID) fault("the mbarrier at ", address, " is not initialised");
    return barrier;
  }

  void count(int arrivals, int more_bytes) {
    pending -= arrivals, bytes += more_bytes;
    if (pending < 0) fault("an mbarrier gets more arrivals than it expects");
    if (!pending && !bytes) pending = expected, parity ^= 1;
  }
};

inline Run mbarrier_instruction(const Opcode& op) {
  if (op.has("init")) {
    return each_lane([](Warp& warp, const Operands& operands, u32 lane) {
      const i32 count = warp.values(operands[1])[lane];
      const Mbarrier barrier = {count, count, 0, Mbarrier::VALID, 0};
      memcpy(shared_bytes(warp, warp.address(operands[0], lane), 8, Access::write), &barrier, 8);
    });
  }
  if (op.has("arrive") || op.has("expect_tx")) {
    return each_lane([arrives = op.has("arrive"), expects = op.has("expect_tx")](Warp& warp, const Operands& operands,
                                                                                 u32 lane) {
      const i32 amount = operands.size() > 1u + arrives ? warp.values(operands.back())[lane] : 1;
      Mbarrier::at(warp, warp.address(operands[arrives], lane)).count(expects ? arrives : amount, expects ? amount : 0);
    });
  }
  if (!op.has("parity")) return {};
  return [waits = op.has("try_wait")](Warp& warp, const Operands& operands, u32 lanes) {
    u32 waiting = 0;
    FOR_LANES(lane, lanes) {
      const bool is_over =
          Mbarrier::at(warp, warp.address(operands[1], lane)).parity != (warp.values(operands[2])[lane] & 1);
      warp.values(operands[0])[lane] = is_over;
      waiting |= u32(waits && !is_over) << lane;
    }
    return waiting;
  };
}

// Writes `data` into shared memory at some later time, and then counts it on an mbarrier.
inline void deliver(Warp& warp, u32 address, std::vector<u8> data, u32 barrier) {
  if (address >> RANK_SHIFT != barrier >> RANK_SHIFT) fault("the mbarrier lies in another block than the destination");
  memset(shared_bytes(warp, address, data.size(), Access::async_write), POISON, data.size());
  warp.launch->in_flight.push_back({[=, &warp] {
    memcpy(shared_bytes(warp, address, data.size(), Access::async_write), data.data(), data.size());
    Mbarrier::at(warp, barrier).count(0, -i32(data.size()));
  }});
}

inline u32 bulk_size(Warp& warp, const Operands& operands, u32 lane) {
  const u32 bytes = warp.values(operands[2])[lane];
  if (!bytes || bytes % 16) fault("a bulk copy of ", bytes, " bytes");
  return bytes;
}

// From shared to global memory, as a copy or a reduction.
inline Run bulk_store(const Opcode& op) {
  const Update update(op.has("reduce") ? op : Opcode{{"exch", "b64"}});
  return each_lane([=](Warp& warp, const Operands& operands, u32 lane) {
    const u32 bytes = bulk_size(warp, operands, lane), address = warp.address(operands[1], lane);
    const u32 offset = low_bits(address, RANK_SHIFT);
    u8* to = global_bytes(warp, warp.address(operands[0], lane), bytes, Access::write);
    const u8* from = shared_bytes(warp, address, bytes, Access::read);
    for (u32 at = 0; at < bytes; at += 16) begin_async_read(*warp.block, offset + at);
    warp.bulk_stores[lane].push_back({[=, block = warp.block] {
      for (u32 at = 0, step = update.bytes; at < bytes; at += step) {
        write_value(to + at, update.of(read_value(to + at, step), read_value(from + at, step)), step);
      }
      for (u32 at = 0; at < bytes; at += 16) --block->chunks[(offset + at) / 16].readers;
    }});
  });
}

inline Run bulk_load(const Opcode& op) {
  const bool is_from_shared = !op.has("global"), multicasts = op.has("multicast::cluster");
  return each_lane([=](Warp& warp, const Operands& operands, u32 lane) {
    const u32 bytes = bulk_size(warp, operands, lane), to = warp.address(operands[0], lane),
              barrier = warp.address(operands[3], lane);
    const u8* from = bytes_at(warp, lane, is_from_shared ? Space::shared : Space::global,
                              warp.address(operands[1], lane), bytes, Access::read);
    if (!multicasts) return deliver(warp, to, {from, from + bytes}, barrier);
    FOR_LANES(rank, u16(warp.values(operands[4])[lane])) {
      const auto in_rank = [&](u32 address) { return rank << RANK_SHIFT | low_bits(address, RANK_SHIFT); };
      deliver(warp, in_rank(to), {from, from + bytes}, in_rank(barrier));
    }
  });
}

// The parser marks the form whose fourth operand is a predicate, and not a size, with `ignoring`.
inline Run thread_copy(const Opcode& op) {
  const u32 least_operands = op.has("L2::cache_hint") ? 4 : 3;
  return each_lane([=, is_predicate = op.has("ignoring")](Warp& warp, const Operands& operands, u32 lane) {
    const u32 bytes = warp.values(operands[2])[lane];
    u32 read = operands.size() > least_operands ? warp.values(operands[3])[lane] : bytes;
    if (is_predicate) read = read & 1 ? 0 : bytes;
    if (read > bytes) fault("cp.async reads ", read, " of ", bytes, " bytes");
    const u64 source = warp.address(operands[1], lane);
    if (read) check_alignment(source, bytes), global_bytes(warp, source + read - 1, 1, Access::read);
    const u8* from = read ? global_bytes(warp, source, 1, Access::read) : nullptr;
    u8* to = shared_bytes(warp, warp.address(operands[0], lane), bytes, Access::async_write);
    memset(to, POISON, bytes);
    warp.copies[lane].push_back({[=] { std::fill(std::copy_n(from, read, to), to + bytes, 0); }});
  });
}

inline Run asynchronous(const Opcode& op) {
  if (op.is("mbarrier")) return mbarrier_instruction(op);
  if (op.is("st") && op.has("async")) {
    return each_lane([bytes = op.bits() / 8, count = op.vector_size()](Warp& warp, const Operands& operands, u32 lane) {
      std::vector<u8> data(count * bytes);
      for (u32 at = 0; at < count; ++at) write_value(&data[at * bytes], warp.values(operands[1], at)[lane], bytes);
      deliver(warp, warp.address(operands[0], lane), data, warp.address(operands[2], lane));
    });
  }
  if (!op.is("cp") || op.has("tensor")) return {};
  const auto queues = op.has("bulk") ? &Warp::bulk_stores : &Warp::copies;
  if (op.has("commit_group") || op.has("wait_group") || op.has("wait_all")) {
    return each_lane([=, commits = !op.has("wait_group"), waits = !op.has("commit_group")](
                         Warp& warp, const Operands& operands, u32 lane) {
      if (commits) (warp.*queues)[lane].push_back({.ends_group = true});
      if (waits) finish_groups((warp.*queues)[lane], operands.empty() ? 0 : warp.values(operands[0])[lane]);
    });
  }
  if (op.has("mbarrier")) {
    return each_lane([holds = !op.has("noinc")](Warp& warp, const Operands& operands, u32 lane) {
      const u32 barrier = warp.address(operands[0], lane);
      Mbarrier::at(warp, barrier).pending += holds;
      warp.copies[lane].push_back({.finish = [=, &warp] { Mbarrier::at(warp, barrier).count(1, 0); }, .signals = true});
    });
  }
  if (op.has("prefetch")) return NOTHING;
  if (op.has("bulk_group")) return bulk_store(op);
  return op.has("reduce") ? Run() : op.has("bulk") ? bulk_load(op) : thread_copy(op);
}

// Finishes a thread's copies up to the first that signals an mbarrier. Returns whether there was one.
inline bool finish_signalled(Queue& copies) {
  if (std::ranges::none_of(copies, &Pending::signals)) return false;
  for (bool has_signalled = false; !has_signalled; copies.pop_front()) {
    if (copies.front().finish) copies.front().finish();
    has_signalled = copies.front().signals;
  }
  return true;
}
