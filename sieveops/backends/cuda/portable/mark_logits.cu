// mark_logits: raises the positions that a row must keep to +inf, and scores each of its blocks by their maximum.
//
// A thread takes one block of positions, which at the usual size of 8 is one sector of logits. They are read only for
// the blocks' scores, and then bound the time.
#include "portable/candidates.cuh"

struct Params {
  BatchView batch;
  BlockList list;
  float* logits;
  const int* keep_from;  // null if `keep_last` holds
  int* counts;           // of each row's columns, and then of each row's blocks
  float* scores;         // may be null
  i64 logits_stride, scores_stride;
  int keep_first, keep_last;
  int splits;  // of a row
};

// fmaxf passes over NaN.
INLINE float largest(const float* cells, int count) {
  float best = -infinity();
  int done = 0;
  if (reinterpret_cast<u64>(cells) % 16 == 0) {
#pragma unroll 2
    for (; done <= count - 4; done += 4) {
      const float4 four = *reinterpret_cast<const float4*>(cells + done);
      best = fmaxf(fmaxf(best, fmaxf(four.x, four.y)), fmaxf(four.z, four.w));
    }
  }
  for (; done < count; ++done) best = fmaxf(best, cells[done]);
  return best;
}

extern "C" __global__ __launch_bounds__(THREADS) void mark_logits(const __grid_constant__ Params params) {
  const i64 row = blockIdx.x / params.splits, size = params.list.block_size;
  const u32 own = blockIdx.x % params.splits * THREADS + threadIdx.x;
  wait_for_inputs();
  allow_next_kernel();

  const RowView view = view_row(params.batch, row);
  const u32 count = params.list.columns_of(view.length), blocks = ceil_div<u32>(count, size);
  const int keep_from = params.keep_from ? params.keep_from[row] : view.length - params.keep_last;
  if (own == 0) params.counts[row] = count, params.counts[params.batch.num_rows + row] = blocks;
  for (u32 number = own; number < blocks; number += params.splits * THREADS) {
    const i64 first = params.list.block_number(row, number) * size, column = number * size;
    const int present = first < 0 ? 0 : max(min(min(view.length - first, count - column), size), 0ll);
    float* const cells = params.logits + row * params.logits_stride + column;
    float best = params.scores ? largest(cells, present) : 0;
    if (first < params.keep_first || first + present > keep_from) {
      for (int i = 0; i < present; ++i) {
        const int position = first + i;
        const bool is_kept = position < params.keep_first || position >= keep_from;
        if (is_kept && locate(params.batch, view, position).page >= 0) cells[i] = best = infinity();
      }
    }
    const bool is_last = present > 0 && first + present == view.length;
    if (params.scores) params.scores[row * params.scores_stride + number] = is_last ? infinity() : best;
  }
}
