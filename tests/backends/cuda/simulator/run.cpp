// Loads a program that ptx.py has assembled, and runs its grid: a cluster at a time, its warps in a random order.
#include <numeric>
#include <random>
#include <set>
#include "arithmetic.h"
#include "asynchronous.h"
#include "collectives.h"
#include "matrix.h"

constexpr u64 MOST_STEPS = 2'000'000'000;  // of a cluster, before it counts as hung

struct Instruction {
  enum Kind { plain, branch, exit } kind;
  int guard;  // a predicate's slot, or 0 for none
  bool is_guard_negated;
  Operands operands;
  Run run;
};

struct Program {
  u32 registers, static_shared_bytes, local_bytes;
  std::vector<u64> constants;
  std::vector<Instruction> instructions;
};

// The parser reads each of PTX's special registers once, by such an instruction.
static Run special_register(const Opcode& op) {
  using Read = std::function<u64(const Warp&, u32 lane)>;
  const int axis = op.parts.size() > 2 ? op.type()[0] - 'x' : 0;
  const std::map<Name, Read> known = {
      {"tid", [=](const Warp& warp, u32 lane) { return axis ? 0 : 32 * warp.index + lane; }},
      {"ntid", [=](const Warp& warp, u32) { return axis ? 1 : warp.launch->threads; }},
      {"ctaid", [=](const Warp& warp, u32) { return warp.block->index[axis]; }},
      {"nctaid", [=](const Warp& warp, u32) { return warp.launch->grid[axis]; }},
      {"clusterid", [=](const Warp& warp, u32) { return warp.block->index[axis] / (axis ? 1 : warp.launch->cluster); }},
      {"nclusterid",
       [=](const Warp& warp, u32) { return warp.launch->grid[axis] / (axis ? 1 : warp.launch->cluster); }},
      {"cluster_ctarank", [](const Warp& warp, u32) { return warp.block->rank; }},
      {"cluster_nctarank", [](const Warp& warp, u32) { return warp.launch->cluster; }},
      {"laneid", [](const Warp&, u32 lane) { return lane; }},
      {"lanemask_lt", [](const Warp&, u32 lane) { return low_bits(ALL_LANES, lane); }},
      {"lanemask_le", [](const Warp&, u32 lane) { return low_bits(ALL_LANES, lane + 1); }},
      {"shared_base", [](const Warp& warp, u32) { return warp.block->rank << RANK_SHIFT | RESERVED_SHARED; }},
      {"params_base", [](const Warp& warp, u32) { return warp.launch->params; }}};
  if (!known.contains(op.parts[1])) return {};
  return each_lane([read = known.at(op.parts[1])](Warp& warp, const Operands& operands, u32 lane) {
    warp.values(operands[0])[lane] = read(warp, lane) + operands[0].offset;
  });
}

static Run decode(const Opcode& op) {
  if (op.is("special")) return special_register(op);
  if (op.is("trap")) return each_lane([](Warp&, const Operands&, u32) { fault("the kernel trapped"); });
  if (op.is("griddepcontrol") && op.has("wait"))
    return each_lane([](Warp& warp, const Operands&, u32) { warp.has_waited_for_inputs = true; });
  if (op.is("fence") && op.has("proxy"))
    return each_lane([](Warp& warp, const Operands&, u32) { ++warp.block->proxy_fences; });
  for (const char* hint : {"bra", "ret", "exit", "griddepcontrol", "fence", "membar", "prefetch", "createpolicy",
                           "setmaxnreg", "nanosleep"}) {
    if (op.is(hint)) return NOTHING;
  }
  for (const auto family : {asynchronous, matrix_instruction, collective, memory_instruction, arithmetic}) {
    if (Run run = family(op)) return run;
  }
  fault("the simulator lacks this instruction");
}

static void read_program(std::istream& text, Program& program) {
  u32 constants;
  text >> program.registers >> program.static_shared_bytes >> program.local_bytes >> constants;
  for (u64 value; constants-- && text >> value;) program.constants.insert(program.constants.end(), 32, value);
  std::map<Name, Run> decoded;
  for (Name name; text >> name;) {
    Opcode op;
    std::istringstream parts(name);
    for (Name part; std::getline(parts, part, '.');) op.parts.push_back(part);
    Instruction& next = program.instructions.emplace_back();
    next.kind = op.is("bra")                    ? Instruction::branch
                : op.is("ret") || op.is("exit") ? Instruction::exit
                                                : Instruction::plain;
    next.run = decoded.contains(name) ? decoded[name] : decoded[name] = decode(op);
    u32 count;
    text >> next.guard >> next.is_guard_negated >> count;
    next.operands.resize(count);
    for (Operand& operand : next.operands) {
      text >> operand.offset >> count;
      operand.slots.resize(count);
      for (int& slot : operand.slots) text >> slot;
    }
  }
}

// Runs the lanes at one place until they part, wait or meet others. Returns how many instructions that was.
static u32 run_lanes(const Program& program, Warp& warp, int place, u32 most) {
  const u32 lanes = warp.lanes_at.extract(place).mapped();
  const auto ahead = warp.lanes_at.upper_bound(place);
  const int meeting = ahead == warp.lanes_at.end() ? -1 : ahead->first;
  const auto put = [&](int at, u32 some) { some && (warp.lanes_at[at] |= some); };
  u32 steps = 0;
  try {
    for (; steps < most && place != meeting; ++place, ++steps) {
      const Instruction& next = program.instructions[place];
      u32 chosen = next.guard ? ballot(warp.values(next.guard), lanes) ^ (next.is_guard_negated ? lanes : 0) : lanes;
      if (chosen && next.kind == Instruction::plain) chosen = next.run(warp, next.operands, chosen);
      if (!chosen) continue;
      if (next.kind != Instruction::exit)
        put(next.kind == Instruction::branch ? next.operands[0].offset : place, chosen);
      else if (!(warp.alive &= ~chosen)) --warp.block->live_warps;
      put(place + 1, lanes & ~chosen);
      return steps + (next.kind != Instruction::plain || chosen != lanes);
    }
  } catch (const Fault& found) {
    const u32* index = warp.block->index;
    std::ostringstream text;
    text << found.message << ", in warp " << warp.index << " of block (" << index[0] << ", " << index[1] << ", "
         << index[2] << ")";
    throw Fault{text.str(), place};
  }
  put(place, lanes);
  return steps;
}

// The lanes that are furthest behind go first, so that those of a branch meet again after it.
static u32 run_warp(const Program& program, Warp& warp, u32 most) {
  u32 steps = 0;
  for (auto group = warp.lanes_at.begin(); steps < most && group != warp.lanes_at.end();) {
    const int place = group->first;
    const bool was_at_barrier = warp.is_at_barrier;
    const u32 made = run_lanes(program, warp, place, most - steps);
    steps += made + (warp.is_at_barrier && !was_at_barrier);
    group = made ? warp.lanes_at.begin() : warp.lanes_at.upper_bound(place);
  }
  return steps;
}

// Ends a little of the work that an mbarrier waits for. Returns whether there was any.
static bool finish_some(Launch& launch, const std::vector<Warp*>& order, std::mt19937_64& random) {
  bool has_finished = !launch.in_flight.empty();
  for (size_t count = (launch.in_flight.size() + 1) / 2; count--; launch.in_flight.pop_back()) {
    std::swap(launch.in_flight[random() % launch.in_flight.size()], launch.in_flight.back());
    launch.in_flight.back().finish();
  }
  for (Warp* warp : order) {
    if (has_finished && random() % 2) continue;
    for (Queue& copies : warp->copies) has_finished |= finish_signalled(copies);
  }
  return has_finished;
}

[[noreturn]] static void report_hang(const Launch& launch, const char* what) {
  std::ostringstream text;
  for (const Warp& warp : launch.warps) {
    for (const auto& [place, lanes] : warp.lanes_at) {
      text << "\n  block " << warp.block->index[0] << ", warp " << warp.index << ", lanes " << std::hex << lanes
           << std::dec << ": @" << place;
    }
  }
  fault(what, text.str());
}

static void start_cluster(const Program& program, Launch& launch, u64 first_block) {
  const u32 warps = (launch.threads + 31) / 32,
            shared = RESERVED_SHARED + program.static_shared_bytes + launch.shared_bytes;
  launch.register_file.assign(32ull * program.registers * warps * launch.cluster, ~0ull);
  launch.blocks.assign(launch.cluster, {});
  launch.warps.resize(warps * launch.cluster);
  for (u32 rank = 0; rank < launch.cluster; ++rank) {
    const u32 at = first_block + rank, width = launch.grid[0], height = launch.grid[1];
    Block& block = launch.blocks[rank] = {{at % width, at / width % height, at / width / height}, rank, warps};
    block.shared.assign(shared, POISON), block.chunks.resize(shared / 16 + 1);
    for (u32 index = 0; index < warps; ++index) {
      Warp& warp = launch.warps[rank * warps + index];
      warp.launch = &launch, warp.block = &block, warp.index = index;
      warp.registers = &launch.register_file[32ull * program.registers * (rank * warps + index)];
      warp.lanes_at[0] = warp.alive = low_bits(ALL_LANES, launch.threads - 32 * index);
      warp.local.assign(32 * program.local_bytes, POISON);
      warp.has_waited_for_inputs = false, warp.cluster_arrivals = 0;
    }
  }
}

static void run_cluster(const Program& program, Launch& launch, std::mt19937_64& random) {
  std::vector<Warp*> order;
  for (Warp& warp : launch.warps) order.push_back(&warp);
  for (u64 steps = 0; std::ranges::any_of(launch.blocks, &Block::live_warps);) {
    std::ranges::shuffle(order, random);
    const u64 before = steps;
    // Long turns let a warp get as far ahead as its barriers allow, and short ones interleave.
    for (Warp* warp : order) steps += run_warp(program, *warp, random() % 4 ? 20000 : 1 + random() % 200);
    const bool is_stuck = steps == before;
    if ((is_stuck || random() % 8 == 0) && !finish_some(launch, order, random) && is_stuck)
      report_hang(launch, "deadlock");
    if (steps > MOST_STEPS) report_hang(launch, "endless loop");
  }
  while (finish_some(launch, order, random)) continue;
  for (Warp& warp : launch.warps) {
    for (Queue& stores : warp.bulk_stores) {
      if (std::ranges::any_of(stores, [](const Pending& each) { return bool(each.finish); }))
        fault("a block exits while a bulk store reads its shared memory");
      stores.clear();
    }
    for (Queue& copies : warp.copies) copies.clear();
    warp.matrix_work.clear();
  }
}

// Both return null, or a fault's message, in which "@N" stands for the program's instruction N.
static thread_local std::string message;

extern "C" const char* load_program(const char* text, Program** result) {
  std::istringstream stream(text);
  *result = new Program;
  try {
    read_program(stream, **result);
    return nullptr;
  } catch (const Fault& found) {
    return (message = found.message + ": @" + std::to_string((*result)->instructions.size() - 1)).c_str();
  }
}

// `shape` holds the grid, and then the threads, the cluster's blocks and the shared bytes. `ranges` holds pairs.
extern "C" const char* launch_program(Program* program, const u32* shape, u64 params, const u64* ranges, u32 count,
                                      u64 seed) {
  Launch launch = {{shape[0], shape[1], shape[2]}, shape[3], shape[4], shape[5], params, {}, program->constants.data()};
  static thread_local std::set<u64> settled;
  settled.insert(params);
  for (u32 at = 0; at < count; at += 2) launch.allocations[ranges[at + 1]] = {ranges[at], settled.contains(ranges[at])};
  settled.clear();
  std::mt19937_64 random(seed);
  std::vector<u64> clusters(u64(shape[0]) * shape[1] * shape[2] / launch.cluster);
  std::iota(clusters.begin(), clusters.end(), 0);
  std::ranges::shuffle(clusters, random);
  try {
    for (u64 cluster : clusters)
      start_cluster(*program, launch, cluster * launch.cluster), run_cluster(*program, launch, random);
    for (const auto& [end, each] : launch.allocations) {
      if (each.is_read && !each.is_written) settled.insert(each.start);
    }
    return nullptr;
  } catch (const Fault& found) {
    return (message = found.message + (found.place < 0 ? "" : ": @" + std::to_string(found.place))).c_str();
  }
}
