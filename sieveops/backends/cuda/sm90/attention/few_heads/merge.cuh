// Ends a row. The scorers merge their softmaxes, and their cluster's, into factors for each head's sums. In a
// cluster the value warps then send each piece of those, in fp32, to the block that adds it up.
#pragma once
#include "sm90/attention/few_heads/query.cuh"
#include "sm90/attention/few_heads/values.cuh"

// Stores into another block's shared memory, and counts the bytes on that block's barrier.
INLINE void send(const void* place, float4 value, const u64& barrier, u32 rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   address_in_block(shared_address(place), rank)),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
               "r"(address_in_block(shared_address(&barrier), rank))
               : "memory");
}

// Blocks own the pieces in turn.
INLINE void expect_deliveries(Shared& shared, u32 splits) {
  const u32 own_pieces = (PIECES + splits - 1 - cluster_rank()) / splits;
  barrier_arrive_expecting(shared_address(&shared.summaries_delivered), splits * sizeof(Summary[HEADS]));
  barrier_arrive_expecting(shared_address(&shared.pieces_delivered), splits * own_pieces * sizeof(float4[32]));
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

INLINE Summary combine_cluster(const Params& params, const Work& work, Shared& shared, const Summary& own) {
  cluster_wait();  // every block's barriers are ready
  for (int rank = place_in_octet(); rank < params.splits; rank += 8)
    send(&shared.block_summaries[work.split][head_of_octet()], {own.reference, own.total, own.rounded_total, own.max},
         shared.summaries_delivered, rank);
  cluster_arrive_relaxed();
  wait_on(shared.summaries_delivered, 0);
  return combine<MOST_SPLITS / 8>(shared.block_summaries, params.splits);
}

// The scorers' part. An empty head gives 0 whatever its sink.
INLINE void publish_factors(const Params& params, const Work& work, Shared& shared, u32 parity) {
  const int head = work.first_head + head_of_octet();
  const float sink = params.sink && head < params.heads ? params.sink[head] : 0.0f;
  named_sync(SCORER_BARRIER, SCORERS * 32);
  const Summary own = combine<1>(shared.scorer_summaries, SCORERS);
  const Summary whole = params.splits > 1 ? combine_cluster(params, work, shared, own) : own;
  const float2 factors = {__fdividef(fast_exp2(own.reference - whole.reference), whole.rounded_total),
                          params.sink ? share_beside_sink(sink, whole.reference, whole.total) : 1.0f};
  const bool writes = place_in_octet() == 0;
  wait_on(shared.factors_read, parity ^ 1);
  if (writes) shared.factors[head_of_octet()] = whole.total == 0.0f ? float2{} : factors;
  arrive_on(shared.factored);
  if (writes && work.split == 0 && head < params.heads) {
    const i64 cell = static_cast<i64>(work.row) * params.heads + head;
    if (params.lse) params.lse[cell] = (whole.reference + __log2f(whole.total)) * LN_2;
    if (params.max) params.max[cell] = whole.max * LN_2;
  }
}

// A lane has four adjacent dimensions of fp8 values, and two pairs of others.
INLINE void write_piece(const Params& params, const Work& work, int piece, float4 sums) {
  const int head = work.first_head + piece % 2 * 8 + lane_index() / 4, dim = piece / 2 * 16;
  u16* out = params.out.at(work.row, head) + dim;
  const u32 low = pack_elements(sums.x, sums.y), high = pack_elements(sums.z, sums.w);
  if (head >= params.heads) return;
  if (FP8_DIM == VALUE_DIM || (QUANTIZED && dim < FP8_DIM)) {
    reinterpret_cast<uint2*>(out)[lane_index() % 4] = {low, high};
  } else {
    u32* pairs = reinterpret_cast<u32*>(out) + lane_index() % 4;
    pairs[0] = low, pairs[4] = high;
  }
}

INLINE void add_up_in_cluster(const Params& params, const Work& work, Shared& shared, u32 slice,
                              const float4 (&pieces)[SLICE_PIECES]) {
  const u32 lane = lane_index(), splits = params.splits;
  const u32 reciprocal = static_cast<u32>(__fdividef(4096.0f, splits)) + 1;  // exact enough for 64 pieces
  cluster_wait();  // every block is done with its tiles, whose place the pieces take
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) {
    const u32 piece = slice * SLICE_PIECES + i, first = (piece * reciprocal >> 12) * splits;
    send(&shared.pieces[first + work.split][lane], pieces[i], shared.pieces_delivered, piece - first);
  }
  wait_on(shared.pieces_delivered, 0);
#pragma unroll 1
  for (u32 first = slice * splits; first + work.split < PIECES; first += SLICES * splits) {
    float4 sums = {};
#pragma unroll 1
    for (u32 rank = 0; rank < splits; rank += 4) {
      float4 parts[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (rank + i < splits) parts[i] = shared.pieces[first + rank + i][lane];
#pragma unroll
      for (const float4& part : parts) sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
    }
    write_piece(params, work, first + work.split, sums);
  }
}

// The value warps' part.
INLINE void write_output(const Params& params, const Work& work, Shared& shared, u32 parity, u32 slice,
                         const SliceSums& sums) {
  if (params.splits > 1) cluster_wait(), cluster_arrive_relaxed();
  wait_on(shared.factored, parity);
  float4 pieces[SLICE_PIECES];
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) {
    const float2 factors = shared.factors[i % 2 * 8 + lane_index() / 4];
    const float first = factors.x * sums.lacking, last = factors.y * sums.top;
    const float4 own = sums.pieces[i];
    pieces[i] = {own.x * first * last, own.y * first * last, own.z * first * last, own.w * first * last};
  }
  arrive_on(shared.factors_read);
  if (params.splits > 1) return add_up_in_cluster(params, work, shared, slice, pieces);
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) write_piece(params, work, slice * SLICE_PIECES + i, pieces[i]);
}
