// Ends a row. The score warps merge their softmaxes into factors for each head's sums. In a cluster the value warps
// then send each piece of the block's output, in fp32, to the block that adds it up, while the score warps work out its
// weight.
#pragma once
#include "sm90/attention/few_heads/query.cuh"
#include "sm90/attention/few_heads/values.cuh"

INLINE void expect_deliveries(Shared& shared, u32 splits) {
  mbarrier::arrive_expecting(shared.summaries_delivered, splits * sizeof(Summary[HEADS]));
  mbarrier::arrive_expecting(shared.pieces_delivered, pieces_to_receive(PIECES, splits) * sizeof(Piece));
}

// Eight lanes merge their head's parts, of which there are at most 8 EACH.
template <int EACH>
INLINE Summary combine(const Summary (*parts)[HEADS], int count) {
  Summary own[EACH], whole = {LOWEST, 0.0f, 0.0f, -infinity()};
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    own[i] = i * 8 + place_in_octet() < count ? parts[i * 8 + place_in_octet()][head_of_octet()] : whole;
#pragma unroll
  for (const Summary& part : own)
    whole.reference = fmaxf(whole.reference, part.reference), whole.max = fmaxf(whole.max, part.max);
#pragma unroll
  for (int step = 1; step < 8; step *= 2) {
    whole.reference = fmaxf(whole.reference, __shfl_xor_sync(FULL_WARP, whole.reference, step));
    whole.max = fmaxf(whole.max, __shfl_xor_sync(FULL_WARP, whole.max, step));
  }
#pragma unroll
  for (const Summary& part : own) {
    const float weight = fast_exp2(part.reference - whole.reference);
    whole.total = fmaf(weight, part.total, whole.total);
    whole.rounded_total = fmaf(weight, part.rounded_total, whole.rounded_total);
  }
#pragma unroll
  for (int step = 1; step < 8; step *= 2) {
    whole.total += __shfl_xor_sync(FULL_WARP, whole.total, step);
    whole.rounded_total += __shfl_xor_sync(FULL_WARP, whole.rounded_total, step);
  }
  return whole;
}

// An empty head gives 0 whatever its sink.
INLINE float2 output_factors(const Summary& summary, bool has_sink, float sink) {
  const float2 factors = {__fdividef(1.0f, summary.rounded_total),
                          has_sink ? share_beside_sink(sink, summary.reference, summary.total) : 1.0f};
  return summary.total == 0.0f ? float2{} : factors;
}

INLINE Summary combine_cluster(const Params& params, const Task& task, Shared& shared, const Summary& own, float sink) {
  cluster::wait();
  for (int rank = place_in_octet(); rank < params.splits; rank += 8)
    cluster::send(&shared.block_summaries[task.split][head_of_octet()],
                  float4{own.reference, own.total, own.rounded_total, own.max}, shared.summaries_delivered, rank);
  mbarrier::wait(shared.summaries_delivered, 0);
  const Summary whole = combine<MOST_SPLITS / 8>(shared.block_summaries, params.splits);
  const float2 factors = output_factors(whole, params.sink, sink);
  for (int rank = place_in_octet(); rank < params.splits; rank += 8) {
    const Summary& part = shared.block_summaries[rank][head_of_octet()];
    shared.block_shares[rank][head_of_octet()] =
        fast_exp2(part.reference - whole.reference) * (part.rounded_total * factors.x);
  }
  if (place_in_octet() == 0) shared.shares_beside_sink[head_of_octet()] = factors.y;
  mbarrier::arrive(shared.pieces_delivered);
  return whole;
}

// The score warps' part.
INLINE void publish_factors(const Params& params, const Task& task, Shared& shared, u32 parity) {
  const Output output = output_of(params, task);
  const int head = task.first_head + head_of_octet();
  const float sink = output.sink() && head < params.heads ? output.sink()[head] : 0.0f;
  block::sync(SCORE_BARRIER, SCORE_WARPS * 32);
  const Summary own = combine<1>(shared.scorer_summaries, SCORE_WARPS);
  const bool writes = place_in_octet() == 0;
  const float2 factors = output_factors(own, output.sink() && params.splits == 1, sink);
  mbarrier::wait(shared.factors_read, parity ^ 1);
  if (writes) shared.factors[head_of_octet()] = factors;
  mbarrier::arrive(shared.factors_ready);
  const Summary whole = is_split(params) ? combine_cluster(params, task, shared, own, sink) : own;
  if (writes && task.split == 0 && head < params.heads) {
    const i64 cell = static_cast<i64>(output.row) * params.heads + head;
    if (output.lse()) output.lse()[cell] = log_sum_exp(whole.reference, whole.total);
    if (output.max()) output.max()[cell] = whole.max * LN_2;
  }
}

// A lane has four adjacent dimensions of fp8 values, and two pairs of others.
INLINE void write_piece(const Params& params, const Task& task, const Output& output, int piece, float4 sums) {
  const int head = task.first_head + piece % 2 * 8 + lane_index() / 4, dim = piece / 2 * 16;
  u16* out = output.at(head) + dim;
  const u32 low = codec::pack<OPERAND>(sums.x, sums.y), high = codec::pack<OPERAND>(sums.z, sums.w);
  if (head >= params.heads) return;
  if (FP8_DIM == VALUE_DIM || (QUANTIZED && dim < FP8_DIM)) {
    reinterpret_cast<uint2*>(out)[lane_index() % 4] = {low, high};
  } else {
    u32* pairs = reinterpret_cast<u32*>(out) + lane_index() % 4;
    pairs[0] = low, pairs[4] = high;
  }
}

// The cluster numbers the pieces across the slices, so that the warps' next ones go to different blocks.
INLINE void add_up_in_cluster(const Params& params, const Task& task, Shared& shared, u32 slice,
                              const float4 (&pieces)[SLICE_PIECES]) {
  const u32 lane = lane_index(), splits = params.splits;
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) {
    const Route route(i * VALUE_WARPS + slice, splits, task.split);
    send_or_keep(&shared.pieces()[route.slot][lane], pieces[i], shared.pieces_delivered, route.owner, task.split);
  }
  mbarrier::arrive(shared.pieces_delivered);
  mbarrier::wait(shared.pieces_delivered, 0);
#pragma unroll 1
  for (u32 first = slice * splits; first + task.split < PIECES; first += VALUE_WARPS * splits) {
    const u32 number = first + task.split, piece = number % VALUE_WARPS * SLICE_PIECES + number / VALUE_WARPS;
    const u32 head = piece % 2 * 8 + lane / 4;
    const float last = shared.shares_beside_sink[head];
    float4 sums = {};
#pragma unroll 1
    for (u32 rank = 0; rank < splits; rank += 4) {
      float4 parts[4] = {};
      float shares[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (rank + i < splits) parts[i] = shared.pieces()[first + rank + i][lane];
        if (rank + i < splits) shares[i] = shared.block_shares[rank + i][head];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums = {sums.x + shares[i] * parts[i].x, sums.y + shares[i] * parts[i].y, sums.z + shares[i] * parts[i].z,
                sums.w + shares[i] * parts[i].w};
      }
    }
    write_piece(params, task, output_of(params, task), piece,
                {sums.x * last, sums.y * last, sums.z * last, sums.w * last});
  }
}

// The value warps' part.
INLINE void write_output(const Params& params, const Task& task, Shared& shared, u32 parity, u32 slice,
                         const SliceSums& sums) {
  if (is_split(params)) cluster::wait();
  mbarrier::wait(shared.factors_ready, parity);
  float4 pieces[SLICE_PIECES];
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) {
    const float2 factors = shared.factors[i % 2 * 8 + lane_index() / 4];
    const float first = factors.x * sums.lacking, last = factors.y * sums.top;
    const float4 own = sums.pieces[i];
    pieces[i] = {own.x * first * last, own.y * first * last, own.z * first * last, own.w * first * last};
  }
  mbarrier::arrive(shared.factors_read);
  if (is_split(params)) return add_up_in_cluster(params, task, shared, slice, pieces);
  const Output output = output_of(params, task);
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) write_piece(params, task, output, slice * SLICE_PIECES + i, pieces[i]);
}
