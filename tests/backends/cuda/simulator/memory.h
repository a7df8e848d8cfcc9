// Loads, stores and atomics. Every access is checked for its bounds and its alignment.
#pragma once
#include "numbers.h"

enum class Space { generic, global, shared, local, constant };
enum class Access { read, early_read, write, async_write };  // an early read may come before `wait_for_inputs()`
constexpr u64 SHARED_WINDOW = 1ull << 60, LOCAL_WINDOW = 2ull << 60;  // of generic addresses

inline Space space_of(const Opcode& op) {
  if (op.has("param") || op.has("const")) return Space::constant;
  return op.mentions("shared") ? Space::shared
         : op.has("global")    ? Space::global
         : op.has("local")     ? Space::local
                               : Space::generic;
}

inline void check_alignment(u64 address, u32 bytes) {
  if (address % std::min(bytes, 16u))
    fault("an access of ", bytes, " bytes at 0x", std::hex, address, " is misaligned");
}

inline u8* global_bytes(Warp& warp, u64 address, u32 bytes, Access access) {
  check_alignment(address, bytes);
  const auto found = warp.launch->allocations.upper_bound(address);
  if (found == warp.launch->allocations.end() || address < found->second.start || address + bytes > found->first) {
    fault("an access of ", bytes, " bytes at 0x", std::hex, address, " lies outside every tensor");
  }
  Allocation& allocation = found->second;
  const bool may_be_early = access == Access::early_read || (access == Access::read && allocation.is_settled);
  if (!may_be_early && !warp.has_waited_for_inputs) fault("global memory is touched before wait_for_inputs()");
  if (warp.has_waited_for_inputs) (access == Access::write ? allocation.is_written : allocation.is_read) = true;
  return reinterpret_cast<u8*>(address);
}

inline Block& owner_of(Warp& warp, u32 address) {
  if (address >> RANK_SHIFT >= warp.launch->cluster)
    fault("shared address 0x", std::hex, address, " lies outside the cluster");
  return warp.launch->blocks[address >> RANK_SHIFT];
}

inline u8* shared_bytes(Warp& warp, u32 address, u32 bytes, Access access) {
  check_alignment(address, bytes);
  Block& block = owner_of(warp, address);
  const u32 offset = low_bits(address, RANK_SHIFT);
  if (offset < RESERVED_SHARED || offset + u64(bytes) > block.shared.size()) {
    fault("an access of ", bytes, " bytes at ", offset, " lies outside shared memory, which ends at ",
          block.shared.size());
  }
  if (&block != warp.block && !block.live_warps) fault("block ", block.rank, " of the cluster has already exited");
  for (u32 at = offset / 16; access >= Access::write && 16 * at < offset + bytes; ++at) {
    if (block.chunks[at].readers)
      fault("shared memory at ", 16 * at, " is written while a wgmma or a bulk store may read it");
    block.chunks[at].stored_after = access == Access::write ? block.proxy_fences : 0;
  }
  return &block.shared[offset];
}

// For the tensor cores and the copy engine, whose reader must later be taken off the chunk's count.
inline Chunk& begin_async_read(Block& block, u32 offset) {
  Chunk& chunk = block.chunks[offset / 16];
  if (chunk.stored_after == block.proxy_fences) fault("no proxy fence follows the store to shared memory at ", offset);
  ++chunk.readers;
  return chunk;
}

inline u8* bytes_at(Warp& warp, u32 lane, Space space, u64 address, u32 bytes, Access access) {
  if (space == Space::generic && address >> 60 == SHARED_WINDOW >> 60) space = Space::shared;
  if (space == Space::generic && address >> 60 == LOCAL_WINDOW >> 60) space = Space::local;
  if (space == Space::shared) return shared_bytes(warp, address, bytes, access);
  if (space != Space::local)
    return global_bytes(warp, address, bytes, space == Space::constant ? Access::early_read : access);
  if (u32(address) + u64(bytes) > warp.local.size() / 32) fault("an access lies outside local memory");
  return &warp.local[warp.local.size() / 32 * lane + u32(address)];
}

inline u64 read_value(const u8* place, u32 bytes) {
  return bytes == 4 ? *(const u32*)place : bytes == 8 ? *(const u64*)place : bytes == 2 ? *(const u16*)place : *place;
}

inline void write_value(u8* place, u64 value, u32 bytes) {
  if (bytes == 4) *(u32*)place = value;
  else memcpy(place, &value, bytes);
}

// What an atomic or a reduction leaves in memory.
struct Update {
  u32 bytes;
  std::function<u64(u64 old, u64 value)> of;

  explicit Update(const Opcode& op) {
    const SmallFloat* small = small_float(op.type());
    const bool is_signed = op.type()[0] == 's';
    bytes = small ? (op.type().ends_with("x2") ? 4 : 2) : op.bits() / 8;
    const auto is_less = [=, bits = 8 * bytes](u64 a, u64 b) {
      return is_signed ? i64(extended(a, bits, true)) < i64(extended(b, bits, true))
                       : low_bits(a, bits) < low_bits(b, bits);
    };
    if (op.has("exch")) of = [](u64, u64 b) { return b; };
    if (op.has("and")) of = std::bit_and();
    if (op.has("or")) of = std::bit_or();
    if (op.has("xor")) of = std::bit_xor();
    if (op.has("inc")) of = [](u32 a, u32 b) { return a >= b ? 0 : a + 1; };
    if (op.has("min") && !small) of = [=](u64 a, u64 b) { return is_less(a, b) ? a : b; };
    if (op.has("max") && !small) of = [=](u64 a, u64 b) { return is_less(a, b) ? b : a; };
    if (op.has("add")) of = std::plus();
    if (op.has("add") && op.type() == "f32") of = [](u64 a, u64 b) { return bits_of(as<float>(a) + as<float>(b)); };
    if (op.has("add") && op.type() == "f64") of = [](u64 a, u64 b) { return bits_of(as<double>(a) + as<double>(b)); };
    if (op.has("add") && small) {
      of = [=](u64 a, u64 b) {
        const auto half = [&](int part) {
          return small->encode(double(small->decode(a, part)) + small->decode(b, part));
        };
        return half(1) << 16 | half(0);
      };
    }
  }
};

inline Run atomic(const Opcode& op) {
  const Update update(op);
  const bool returns = op.is("atom"), compares = op.has("cas");
  if (!update.of && !compares) return {};
  return each_lane([=, space = space_of(op), count = op.vector_size()](Warp& warp, const Operands& operands, u32 lane) {
    u8* place = bytes_at(warp, lane, space, warp.address(operands[returns], lane), count * update.bytes, Access::write);
    for (u32 at = 0; at < count; ++at, place += update.bytes) {
      const u64 old = read_value(place, update.bytes), value = warp.values(operands[returns + 1], at)[lane];
      if (!compares) write_value(place, update.of(old, value), update.bytes);
      else if (old == low_bits(value, 8 * update.bytes))
        write_value(place, warp.values(operands[3])[lane], update.bytes);
      if (returns) warp.values(operands[0], at)[lane] = old;
    }
  });
}

inline Run memory_instruction(const Opcode& op) {
  const Space space = space_of(op);
  if (op.is("atom") || op.is("red")) return atomic(op);
  if (op.is("cvta")) {
    const u64 window = space == Space::shared ? SHARED_WINDOW : space == Space::local ? LOCAL_WINDOW : 0;
    return each_lane([=, base = op.has("to") ? 0 : window](Warp& warp, const Operands& operands, u32 lane) {
      const u64 address = warp.values(operands[1])[lane];
      warp.values(operands[0])[lane] = window ? base | u32(address) : address;
    });
  }
  if (op.is("mapa")) {
    return each_lane([](Warp& warp, const Operands& operands, u32 lane) {
      const u64 address = warp.values(operands[1])[lane] & ~(0xffull << RANK_SHIFT);
      warp.values(operands[0])[lane] = address | u32(warp.values(operands[2])[lane]) << RANK_SHIFT;
    });
  }
  if (!op.is("ld") && !op.is("st")) return {};
  const u32 bytes = op.bits() / 8, count = op.vector_size();
  if (op.is("st")) {
    return each_lane([=](Warp& warp, const Operands& operands, u32 lane) {
      u8* place = bytes_at(warp, lane, space, warp.address(operands[0], lane), count * bytes, Access::write);
      for (u32 at = 0; at < count; ++at) write_value(place + at * bytes, warp.values(operands[1], at)[lane], bytes);
    });
  }
  const Access access = op.has("relaxed") && op.has("gpu") ? Access::early_read : Access::read;
  return each_lane([=, is_signed = op.type()[0] == 's'](Warp& warp, const Operands& operands, u32 lane) {
    const u8* place = bytes_at(warp, lane, space, warp.address(operands[1], lane), count * bytes, access);
    for (u32 at = 0; at < count; ++at) {
      warp.values(operands[0], at)[lane] = extended(read_value(place + at * bytes, bytes), 8 * bytes, is_signed);
    }
  });
}
