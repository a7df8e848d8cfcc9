// resolve_picks: turns a row's picked columns into positions, unless it is so short that it must get all that it sees.
//
// A block takes one row. A row with k picks costs two round trips to memory. One with fewer is written as if it were
// short, and written again if it turns out to see more than k.
#include "include/block.cuh"
#include "portable/candidates.cuh"

constexpr int PER_THREAD = 4;

struct Params {
  BatchView batch;
  BlockList list;
  const float* logits;
  const int* columns;
  int* out;
  float* scores;  // may be null
  i64 logits_stride, columns_stride, out_stride, scores_stride;
  int k;
};

INLINE void write_pick(const Params& params, i64 row, u32 place, u32 column, int position) {
  params.out[row * params.out_stride + place] = position;
  if (params.scores) {
    const bool is_column = column < static_cast<u32>(params.list.width);
    params.scores[row * params.scores_stride + place] =
        is_column ? params.logits[row * params.logits_stride + column] : -infinity();
  }
}

// Writes the first k positions that the row sees. Returns how many it sees, or some number above k.
INLINE u32 write_seen(const Params& params, i64 row) {
  __shared__ u32 totals[2][THREADS / 32];  // passes alternate, so that one barrier a pass is enough
  const RowView view = view_row(params.batch, row);
  const u32 count = params.list.columns_of(view.length), k = params.k;
  u32 seen = 0;
  for (u32 start = 0, side = 0; start < count && seen <= k; start += PER_THREAD * THREADS, side ^= 1) {
    const u32 first = start + PER_THREAD * threadIdx.x;
    int positions[PER_THREAD];
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const int position = params.list.position_of(row, first + i);
      positions[i] = locate(params.batch, view, position).page >= 0 ? position : -1;
      own += positions[i] >= 0;
    }
    const u32 through = warp::inclusive_sum(own);
    const block::Sums<u32> sums = block::sum_over_warps(totals[side], through);
    u32 place = seen + sums.before + through - own;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (positions[i] >= 0 && place < k) write_pick(params, row, place++, first + i, positions[i]);
    }
    seen += sums.total;
  }
  __syncthreads();
  return seen;
}

extern "C" __global__ __launch_bounds__(THREADS) void resolve_picks(const __grid_constant__ Params params) {
  const i64 row = blockIdx.x;
  const u32 k = params.k;
  const int* const columns = params.columns + row * params.columns_stride;
  wait_for_inputs();
  allow_next_kernel();

  int picked[PER_THREAD];
  const auto load_picks = [&](u32 first) {
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) picked[i] = first + i * THREADS < k ? columns[first + i * THREADS] : -1;
  };
  load_picks(threadIdx.x);
  if (columns[k - 1] < 0) {
    const u32 seen = write_seen(params, row);
    if (seen <= k) {
      for (u32 place = seen + threadIdx.x; place < k; place += THREADS) write_pick(params, row, place, -1, -1);
      return;
    }
  }
  for (u32 first = threadIdx.x; first < k; load_picks(first += PER_THREAD * THREADS)) {
    int positions[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) positions[i] = params.list.position_of(row, picked[i]);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (first + i * THREADS < k) write_pick(params, row, first + i * THREADS, picked[i], positions[i]);
    }
  }
}
