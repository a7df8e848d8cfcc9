// Writes the output. In a cluster, each block first sends every piece of its sums, in fp32, to the block that owns it.
#pragma once
#include "sm90/attention/few_heads/values.cuh"

// Stores into another block's shared memory, and counts the bytes on that block's barrier.
INLINE void send(const void* place, float4 value, const u64& barrier, u32 rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::
                   "r"(address_in_block(shared_address(place), rank)), "f"(value.x), "f"(value.y), "f"(value.z),
               "f"(value.w), "r"(address_in_block(shared_address(&barrier), rank))
               : "memory");
}

// Blocks own the pieces in turn.
INLINE u32 inbox_bytes(int split, int splits) {
  return ((PIECES + splits - 1 - split) / splits * sizeof(float4[32]) + sizeof(Summary[HEADS])) * splits;
}

// Also hands `add` each part's number and weight.
template <class Add>
INLINE Summary combine(const Summary (*parts)[HEADS], int count, int head, Add add) {
  Summary whole = {LOWEST, 0.0f, 0.0f, -infinity()};
#pragma unroll 4
  for (int i = 0; i < count; ++i) whole.reference = fmaxf(whole.reference, parts[i][head].reference);
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const Summary part = parts[i][head];
    const float weight = fast_exp2(part.reference - whole.reference);
    whole.total = fmaf(weight, part.total, whole.total);
    whole.rounded_total = fmaf(weight, part.rounded_total, whole.rounded_total);
    whole.max = fmaxf(whole.max, part.max);
    add(i, weight);
  }
  return whole;
}

INLINE Summary combine_scorers(const Shared& shared, int head) {
  return combine(shared.summaries, SCORERS, head, [](int, float) {});
}

// Writes one head's share of pieces, for a quad.
struct HeadWriter {
  u16* out;  // null past the last head
  float factor;

  INLINE HeadWriter(const Params& params, const Work& work, int own_head, const Summary& summary, bool with_statistics) {
    const int head = work.first_head + own_head;
    out = nullptr;
    if (head >= params.heads) return;
    out = params.out.at(work.row, head);
    factor = __fdividef(1.0f, summary.rounded_total);
    if (params.sink) factor *= __fdividef(summary.total, summary.total + fast_exp2(params.sink[head] * LOG2_E - summary.reference));
    if (summary.total == 0.0f) factor = 0.0f;
    if (with_statistics && lane_index() % 4 == 0) {
      const i64 cell = static_cast<i64>(work.row) * params.heads + head;
      if (params.lse) params.lse[cell] = (summary.reference + __log2f(summary.total)) * LN_2;
      if (params.max) params.max[cell] = summary.max * LN_2;
    }
  }

  // A lane has four adjacent dimensions of fp8 values, and two pairs of others.
  INLINE void write(int piece, float4 sums) const {
    if (!out) return;
    const int dim = piece / 2 * 16;
    const u32 low = pack_elements(sums.x * factor, sums.y * factor), high = pack_elements(sums.z * factor, sums.w * factor);
    if (FP8_DIM == VALUE_DIM || (QUANTIZED && dim < FP8_DIM)) {
      reinterpret_cast<uint2*>(out + dim)[lane_index() % 4] = {low, high};
    } else {
      u32* pairs = reinterpret_cast<u32*>(out + dim) + lane_index() % 4;
      pairs[0] = low, pairs[4] = high;
    }
  }
};

INLINE void write_alone(const Params& params, const Work& work, const Shared& shared, int slice,
                        const float4 (&pieces)[SLICE_PIECES]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = half * 8 + lane_index() / 4;
    const HeadWriter writer(params, work, head, combine_scorers(shared, head), slice == 0);
#pragma unroll
    for (int i = half; i < SLICE_PIECES; i += 2) writer.write(slice * SLICE_PIECES + i, pieces[i]);
  }
}

INLINE void merge_and_write(const Params& params, const Work& work, Shared& shared, int slice,
                            const float4 (&pieces)[SLICE_PIECES]) {
  Inbox& inbox = shared.inbox();
  const int lane = lane_index(), splits = params.splits;
  const int reciprocal = static_cast<int>(__fdividef(4096.0f, splits)) + 1;
#pragma unroll
  for (int i = 0; i < SLICE_PIECES; ++i) {
    const int piece = slice * SLICE_PIECES + i, first = (piece * reciprocal >> 12) * splits;
    send(&inbox.pieces[first + work.split][lane], pieces[i], shared.delivered, piece - first);
  }
  if (const int rank = slice * 2 + lane / HEADS; rank < splits) {
    const Summary own = combine_scorers(shared, lane % HEADS);
    send(&inbox.summaries[work.split][lane % HEADS], {own.reference, own.total, own.rounded_total, own.max}, shared.delivered, rank);
  }
  STAMP(5);
  barrier_wait(shared_address(&shared.delivered), 0);
  STAMP(6);
#pragma unroll 1
  for (int first = slice * splits; first + work.split < PIECES; first += SLICES * splits) {
    const int piece = first + work.split, head = piece % 2 * 8 + lane / 4;
    float4 sums = {};
    const Summary summary = combine(inbox.summaries, splits, head, [&](int rank, float weight) {
      const float4 part = inbox.pieces[first + rank][lane];
      sums = {fmaf(weight, part.x, sums.x), fmaf(weight, part.y, sums.y), fmaf(weight, part.z, sums.z), fmaf(weight, part.w, sums.w)};
    });
    HeadWriter(params, work, head, summary, piece < 2).write(piece, sums);
  }
}
