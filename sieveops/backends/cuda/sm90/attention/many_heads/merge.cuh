// Ends a row that a cluster has split. The value warps send their sums as they are, while the score warps work out
// each block's weight. All warps then add up the pieces that their block owns.
#pragma once
#include "sm90/attention/exchange.cuh"
#include "sm90/attention/many_heads/output.cuh"

// A piece is 16 heads by 32 dimensions: four accumulator fragments, in which a lane has two dimensions of two heads.
using Piece = float4[4][32];

// It takes the place of the stages, once the whole cluster is done with them.
struct Inbox {
  Piece pieces[SLOTS];
  HeadSummary summaries[MOST_SPLITS][HEADS];
  float weights[MOST_SPLITS][HEADS];
  float factors[HEADS];
};
static_assert(sizeof(Inbox) <= sizeof(Shared::stages));

INLINE Inbox& inbox_of(Shared& shared) { return *reinterpret_cast<Inbox*>(shared.stages); }

// The pieces of absent heads come last, and are not sent.
INLINE u32 count_pieces(const Params& params, const Task& task) {
  return min(ceil_div(params.heads - task.first_head, 16) * 16, PIECES);
}

INLINE void expect_deliveries(const Params& params, const Task& task, Shared& shared) {
  mbarrier::init(shared.summaries_delivered, 1);
  mbarrier::init(shared.pieces_delivered, 1 + THREADS);
  mbarrier::arrive_expecting(shared.summaries_delivered, params.splits * sizeof(HeadSummary[HEADS]));
  mbarrier::arrive_expecting(shared.pieces_delivered,
                             pieces_to_receive(count_pieces(params, task), params.splits) * sizeof(Piece));
  mbarrier::fence_init();
}

INLINE void await_free_stages() {
  cluster::arrive_relaxed();
  cluster::wait();
}

INLINE void send_sums(const Params& params, const Task& task, Shared& shared, const float (&sums)[128], int warp) {
  const u32 quarter = warp % 4, half = warp / 4;
  await_free_stages();
  if (quarter * 16 >= count_pieces(params, task)) return;
  // Each store goes to another block than the last. The swizzle spares the reader bank conflicts.
#pragma unroll
  for (int fragment = 0; fragment < 4; ++fragment) {
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const Route route(quarter * 16 + (step + quarter) % 8 * 2 + half, params.splits, task.split);
      const float* own = sums + step * 16 + fragment * 4;
      float4* const place = &inbox_of(shared).pieces[route.slot][fragment][lane_index() ^ fragment];
      send_or_keep(place, {own[0], own[1], own[2], own[3]}, shared.pieces_delivered, route.owner, task.split);
    }
  }
}

// The lanes of a quad share out the blocks, for each of its two heads.
INLINE void weigh_blocks(const Params& params, const Task& task, Shared& shared, const Softmax& softmax, int warp) {
  Inbox& inbox = inbox_of(shared);
  const int first_head = warp * 16 + lane_index() / 4, first_rank = lane_index() % 4;
  const HeadSummary own[2] = {softmax.summary(0), softmax.summary(1)};
  await_free_stages();
#pragma unroll 1
  for (int rank = first_rank; rank < params.splits; rank += 4) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      cluster::send(&inbox.summaries[task.split][first_head + i * 8],
                    float4{own[i].reference, own[i].total, own[i].max, 0.0f}, shared.summaries_delivered, rank);
  }
  mbarrier::wait(shared.summaries_delivered, 0);
#pragma unroll 1
  for (int head = first_head; head < first_head + 16; head += 8) {
    HeadSummary whole = {Softmax::LOWEST, 0.0f, -infinity()};
    for (int rank = first_rank; rank < params.splits; rank += 4) {
      const HeadSummary& part = inbox.summaries[rank][head];
      whole.reference = fmaxf(whole.reference, part.reference), whole.max = fmaxf(whole.max, part.max);
    }
    whole.reference = warp::quad_max(whole.reference), whole.max = warp::quad_max(whole.max);
    for (int rank = first_rank; rank < params.splits; rank += 4) {
      const HeadSummary& part = inbox.summaries[rank][head];
      const float weight = inbox.weights[rank][head] = fast_exp2(part.reference - whole.reference);
      whole.total = fmaf(weight, part.total, whole.total);
    }
    whole.total = warp::quad_sum(whole.total);
    if (first_rank == 0 && task.first_head + head < params.heads) {
      inbox.factors[head] = output_factor(output_of(params, task), task.first_head + head, whole);
      if (task.split == 0) write_statistics(params, output_of(params, task), task.row, task.first_head + head, whole);
    }
  }
}

// A lane adds up one fragment's eight dimensions of two heads.
INLINE void add_up_pieces(const Params& params, const Task& task, Shared& shared, int warp) {
  const Inbox& inbox = inbox_of(shared);
  const u32 lane = lane_index(), fragment = lane % 4, splits = params.splits, pieces = count_pieces(params, task);
  mbarrier::arrive(shared.pieces_delivered);
  mbarrier::wait(shared.pieces_delivered, 0);
#pragma unroll 1
  for (u32 first = warp * splits; first + task.split < pieces; first += THREADS / 32 * splits) {
    const u32 piece = first + task.split, quarter = piece / 16, head = quarter * 16 + lane / 4;
    const u32 dim = piece % 2 * 256 + (piece / 2 - quarter) % 8 * 32 + fragment * 8;
    float sums[2][8] = {};
#pragma unroll 2
    for (u32 rank = 0; rank < splits; ++rank) {
      const float weights[2] = {inbox.weights[rank][head], inbox.weights[rank][head + 8]};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float4 part = inbox.pieces[first + rank][fragment][lane ^ pair];
        const float values[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i / 2][pair * 2 + i % 2] += weights[i / 2] * values[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (task.first_head + head + i * 8 >= params.heads) break;
      const float factor = inbox.factors[head + i * 8];
      const auto pair = [&](int at) { return codec::pack<OPERAND>(sums[i][at] * factor, sums[i][at + 1] * factor); };
      u16* const out = params.out.at(task.row, task.first_head + head + i * 8) + dim;
      *reinterpret_cast<uint4*>(out) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}
