// Ends a row by merging the teams' parts of each piece, which is a slice of a head. In a cluster the result then goes
// to the block that owns the piece, which merges the blocks' parts in the same way.
#pragma once
#include "sm90/attention/slices/shared.cuh"

// A thread's share of a piece that LANES adjacent threads merge.
template <int LANES>
struct Merged {
  static constexpr int CHUNKS = 32 / LANES;
  float4 sums[CHUNKS] = {};
  HeadSummary whole = {Softmax::LOWEST, 0.0f, -infinity()};

  INLINE static int chunk(int i) { return i * LANES + threadIdx.x % LANES; }
  INLINE static bool is_first_lane() { return threadIdx.x % LANES == 0; }

  template <class PartAt>
  INLINE Merged(int parts, PartAt part_at) {
#pragma unroll 4
    for (int i = 0; i < parts; ++i) whole.reference = fmaxf(whole.reference, part_at(i)->summary.reference);
#pragma unroll 4
    for (int i = 0; i < parts; ++i) add(*part_at(i));
  }

  INLINE void add(const Part& part) {
    const HeadSummary summary = part.summary;
    const float share = exp2f(summary.reference - whole.reference);
    whole.total = fmaf(share, summary.total, whole.total), whole.max = fmaxf(whole.max, summary.max);
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      const float4 own = part.sums[chunk(i)];
      sums[i] = {fmaf(share, own.x, sums[i].x), fmaf(share, own.y, sums[i].y), fmaf(share, own.z, sums[i].z),
                 fmaf(share, own.w, sums[i].w)};
    }
  }

  // An empty head gives 0 whatever its sink. The two factors stand apart, as their product may underflow.
  INLINE void write(const Params& params, const Task& task, const Shared& shared, int piece) const {
    const int head = piece / SLICES, slice = piece % SLICES;
    float first = __fdividef(1.0f, whole.total);
    float last = params.sink ? share_beside_sink(shared.sinks[head], whole.reference, whole.total) : 1.0f;
    if (whole.total == 0.0f) first = last = 0.0f;
    uint2* const out = reinterpret_cast<uint2*>(params.out.at(task.row, task.first_head + head) + slice * SLICE_DIM);
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      out[chunk(i)] = {codec::pack<OPERAND>(sums[i].x * first * last, sums[i].y * first * last),
                       codec::pack<OPERAND>(sums[i].z * first * last, sums[i].w * first * last)};
    }
    if (slice != 0 || !is_first_lane()) return;
    const i64 cell = static_cast<i64>(task.row) * params.heads + task.first_head + head;
    if (params.lse) params.lse[cell] = log_sum_exp(whole.reference, whole.total);
    if (params.max) params.max[cell] = whole.max * LN_2;
  }

  INLINE void send(const Params& params, const Task& task, Shared& shared, int piece) const {
    const Route route(piece, params.splits, task.split);
    Part& part = shared.inbox[route.slot];
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i)
      send_or_keep(&part.sums[chunk(i)], sums[i], shared.parts_delivered, route.owner, task.split);
    if (is_first_lane()) {
      send_or_keep(reinterpret_cast<float4*>(&part.summary), {whole.reference, whole.total, whole.max, 0.0f},
                   shared.parts_delivered, route.owner, task.split);
    }
  }
};

INLINE void expect_parts(const Params& params, const Task& task, Shared& shared) {
  const u32 parts = pieces_to_receive(heads_of(params, task) * SLICES, params.splits);
  mbarrier::arrive_expecting(shared.parts_delivered, parts * (sizeof(Part::sums) + sizeof(HeadSummary)));
}

// A block has many pieces of few parts, and an owner few of many, so the latter gives each piece more threads.
INLINE void finish_row(const Params& params, const Task& task, Shared& shared, int warp) {
  const int pieces = heads_of(params, task) * SLICES, splits = params.splits;
  if (is_split(params)) cluster::wait();
#pragma unroll 1
  for (int piece = threadIdx.x / 8; piece < pieces; piece += THREADS / 8) {
    const Merged<8> merged(TEAMS,
                           [&](int team) { return &shared.of_team[team].parts[piece % SLICES][piece / SLICES]; });
    if (is_split(params)) merged.send(params, task, shared, piece);
    else merged.write(params, task, shared, piece);
  }
  if (!is_split(params)) return;
  mbarrier::arrive(shared.parts_delivered);
  mbarrier::wait(shared.parts_delivered, 0);
#pragma unroll 1
  for (int first = warp * splits; first + task.split < pieces; first += WARPS * splits) {
    const Merged<32> merged(splits, [&](int rank) { return &shared.inbox[first + rank]; });
    merged.write(params, task, shared, first + task.split);
  }
}
