// shift_logits: moves the first `length` cells of each row right by the row's start, in place.
//
// A block takes one row from its right end, so that a pass overwrites only cells that have been read. A row that starts
// at 0 is not touched. Bandwidth bounds it.
#include "include/common.cuh"

constexpr int PER_THREAD = 16;

struct Params {
  CELL* logits;
  const int* starts;
  const int* lengths;
  i64 row_stride;
  int width;
  int clean;
};

extern "C" __global__ __launch_bounds__(THREADS) void shift_logits(const __grid_constant__ Params params) {
  CELL* row = params.logits + blockIdx.x * params.row_stride;
  wait_for_inputs();
  allow_next_kernel();
  const int start = min(max(params.starts[blockIdx.x], 0), params.width);
  const int length = min(params.lengths[blockIdx.x], params.width - start);
  if (start == 0) return;

  for (int end = length; end > 0; end -= THREADS * PER_THREAD) {
    const int first = end - THREADS * PER_THREAD + static_cast<int>(threadIdx.x);
    CELL cells[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) cells[i] = first + i * THREADS >= 0 ? row[first + i * THREADS] : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (first + i * THREADS >= 0) row[start + first + i * THREADS] = cells[i];
    }
  }
  const int vacated = params.clean ? min(start, length) : 0;
  for (i64 column = threadIdx.x; column < vacated; column += THREADS) row[column] = UNSEEN_BITS;
}
