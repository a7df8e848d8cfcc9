// force_ends: copies the columns that a row offers to topk, with +inf for the first and last few.
//
// Several blocks share a row when rows are few. Bandwidth is the bound, over the rows' true lengths.
#include "include/common.cuh"

constexpr int PER_THREAD = 8;

struct Params {
  const CELL* scores;
  CELL* copy;
  const int *lengths, *starts;  // may be null
  i64 scores_stride, copy_stride;
  int width;
  int keep_first, keep_last;
  int splits;  // of a row
  u32 infinity_bits;
};

extern "C" __global__ __launch_bounds__(THREADS) void force_ends(const __grid_constant__ Params params) {
  const i64 row = blockIdx.x / params.splits;
  wait_for_inputs();
  allow_next_kernel();

  const i64 start = params.starts ? params.starts[row] : 0, first = max(start, 0ll);
  const i64 size = min(start + (params.lengths ? params.lengths[row] : 0x7fffffff), i64{params.width}) - first;
  const CELL* const scores = params.scores + row * params.scores_stride + first;
  CELL* const copy = params.copy + row * params.copy_stride + first;
  constexpr int TILE = PER_THREAD * THREADS;
  for (i64 base = blockIdx.x % params.splits * TILE + threadIdx.x; base < size; base += params.splits * TILE) {
    CELL cells[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const i64 rank = base + i * THREADS;
      cells[i] = rank >= params.keep_first && rank < size - params.keep_last ? scores[rank] : params.infinity_bits;
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (base + i * THREADS < size) copy[base + i * THREADS] = cells[i];
    }
  }
}
