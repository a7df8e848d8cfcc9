// Shuffles, votes and barriers over a warp, a block or a cluster.
#pragma once
#include "memory.h"

// An instruction whose last operand names the lanes that take part. `result` gives each lane's value and predicate.
template <class Result>
Run among_members(Result result) {
  return [=](Warp& warp, const Operands& operands, u32 lanes) {
    const u64* masks = warp.values(operands.back());
    std::pair<u64, bool> results[32];
    FOR_LANES(lane, lanes) {
      if (!(masks[lane] >> lane & 1)) fault("lane ", lane, " is not in its own mask");
      if (warp.missing(lanes, masks[lane])) return lanes;
    }
    FOR_LANES(lane, lanes) results[lane] = result(warp, operands, lane, masks[lane] & lanes);
    FOR_LANES(lane, operands.size() > 1 ? lanes : 0) {
      warp.values(operands[0])[lane] = results[lane].first;
      if (operands[0].slots.size() > 1) warp.values(operands[0], 1)[lane] = results[lane].second;
    }
    return 0u;
  };
}

inline u32 ballot(const u64* predicates, u32 lanes) {
  u32 votes = 0;
  for (u32 lane = 0; lane < 32; ++lane) votes |= (predicates[lane] & 1) << lane;
  return votes & lanes;
}

inline Run warp_instruction(const Opcode& op) {
  using Result = std::pair<u64, bool>;
  if (op.is("shfl")) {
    return among_members([mode = op.parts[2][0]](Warp& warp, const Operands& operands, int lane, u32 members) {
      const int other = warp.values(operands[2])[lane] & 31, control = warp.values(operands[3])[lane];
      const int segment = control >> 8 & 31, first = lane & segment, bound = first | (control & 31 & ~segment);
      int source = mode == 'u'   ? lane - other
                   : mode == 'd' ? lane + other
                   : mode == 'b' ? lane ^ other
                                 : first | (other & ~segment);
      const bool is_inside = mode == 'u' ? source >= bound : source <= bound;
      if (!is_inside) source = lane;
      return Result(members >> source & 1 ? warp.values(operands[1])[source] : ~0ull, is_inside);
    });
  }
  if (op.is("vote")) {
    return among_members([all = op.has("all"), any = op.has("any"), uniform = op.has("uni")](
                             Warp& warp, const Operands& operands, u32, u32 members) {
      const u32 votes = ballot(warp.values(operands[1]), members);
      return Result(all ? votes == members : any ? votes != 0 : uniform ? !votes || votes == members : votes, false);
    });
  }
  if (op.is("redux")) {
    return among_members([update = Update(op)](Warp& warp, const Operands& operands, u32, u32 members) {
      const u64* values = warp.values(operands[1]);
      u64 total = values[std::countr_zero(members)];
      FOR_LANES(lane, members & (members - 1)) total = update.of(total, values[lane]);
      return Result(total, false);
    });
  }
  if (op.is("match") && op.has("any")) {
    return among_members([bits = op.bits()](Warp& warp, const Operands& operands, u32 own, u32 members) {
      const u64* values = warp.values(operands[1]);
      u32 equal = 0;
      FOR_LANES(lane, members) equal |= u32(!low_bits(values[lane] ^ values[own], bits)) << lane;
      return Result(equal, false);
    });
  }
  if (op.is("activemask")) {
    return [](Warp& warp, const Operands& operands, u32 lanes) {
      FOR_LANES(lane, lanes) warp.values(operands[0])[lane] = lanes;
      return 0u;
    };
  }
  if (!op.is("elect") && !(op.is("bar") && op.has("warp"))) return {};
  return among_members([](Warp&, const Operands&, int lane, u32 members) {
    return Result(std::countr_zero(members), lane == std::countr_zero(members));
  });
}

inline Run named_barrier(const Opcode& op) {
  const bool reduces = op.has("red"), waits = !op.has("arrive"), counts = op.has("popc"), all = op.has("and");
  return [=](Warp& warp, const Operands& operands, u32 lanes) {
    if (warp.missing(lanes)) return lanes;
    const u32 first = std::countr_zero(lanes), name = warp.values(operands[reduces])[first];
    if (name >= 16) fault("there is no barrier ", name);
    NamedBarrier& barrier = warp.block->barriers[name];
    const bool has_size = operands.size() == (reduces ? 4 : 2);
    const u32 warps = has_size ? u32(warp.values(operands[reduces + 1])[first]) / 32 : warp.block->live_warps;
    if (!warp.is_at_barrier) {
      warp.is_at_barrier = true, warp.barrier_generation = barrier.generation, ++barrier.arrived;
      // For `and`, the votes against are counted.
      if (reduces) barrier.votes += std::popcount(ballot(warp.values(operands.back()), lanes) ^ (all ? lanes : 0));
    }
    if (barrier.generation == warp.barrier_generation && barrier.arrived >= warps) {
      barrier = {.last_votes = barrier.votes, .generation = barrier.generation + 1};
    }
    if (waits && barrier.generation == warp.barrier_generation) return lanes;
    warp.is_at_barrier = false;
    FOR_LANES(lane, reduces ? lanes : 0)
    warp.values(operands[0])[lane] = counts ? barrier.last_votes : !barrier.last_votes == all;
    return 0u;
  };
}

inline Run collective(const Opcode& op) {
  if (Run run = warp_instruction(op)) return run;
  if (!op.is("bar") && !op.is("barrier")) return {};
  if (!op.has("cluster")) return named_barrier(op);
  if (op.has("arrive")) return whole_warp([](Warp& warp, const Operands&) { ++warp.cluster_arrivals; });
  return [](Warp& warp, const Operands&, u32 lanes) {
    const auto is_behind = [&](const Warp& other) {
      return other.alive && other.cluster_arrivals < warp.cluster_arrivals;
    };
    return warp.missing(lanes) || std::ranges::any_of(warp.launch->warps, is_behind) ? lanes : 0;
  };
}
