// Cuts all rows' keys, laid end to end, into an equal range for each worker. One block does it, and latency bounds it.
#include "sm90/attention/problem.cuh"

constexpr int THREADS = 256;
constexpr int UNIT = 64;      // columns, and the unit of cost; whole tiles of either kernel
constexpr int ROW_COST = 2;   // of starting and ending a row
constexpr int LEAST_CUT = 4;  // a smaller piece of a row is not worth the extra start

using Cost = i64;

struct RowUnits {
  int of_source[2];

  INLINE int all() const { return of_source[0] + of_source[1]; }
  INLINE int cost() const { return ROW_COST + all(); }
};

// Unlike `view_row`, it lets each lane take a row of its own.
INLINE int length_of_own_row(const BatchView& batch, int row) {
  if (batch.limit == 0) return 0;
  int request = batch.bounds ? 0 : row / batch.rows_each;
  for (int span = batch.bounds ? batch.num_requests : 0; span > 1; span -= span / 2) {
    if (batch.bounds[request + span / 2] <= row) request += span / 2;
  }
  return length_of_row(batch, request, rows_of_request(batch, request), row);
}

INLINE RowUnits units_of(const Params& params, int row) {
  RowUnits units = {};
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const KeySource& source = params.sources[which];
    const RowView view = {0, length_of_own_row(source.batch, row)};
    units.of_source[which] = ceil_div<u32>(columns_of(source, view, row), UNIT);
  }
  return units;
}

// The boundary at which `spent` has been spent, counting from the start of `row`. One near an end of its row moves
// there.
INLINE Boundary boundary_at(const Params& params, int row, Cost spent, Cost slack) {
  for (; row < params.sources[0].batch.num_rows; ++row) {
    const RowUnits units = units_of(params, row);
    if (spent >= units.cost()) {
      spent -= units.cost();
      continue;
    }
    const int before = spent - ROW_COST, after = units.all() - before, first = min(before, units.of_source[0]);
    if (min(before, after) < slack) return {before <= after ? row : row + 1};
    return {row, {static_cast<u32>(first) * UNIT, static_cast<u32>(before - first) * UNIT}};
  }
  return {row};
}

extern "C" __global__ __launch_bounds__(THREADS) void attention_cut(const __grid_constant__ Params params) {
  __shared__ Cost warp_costs[THREADS / 32], starts[THREADS];
  const int rows = params.sources[0].batch.num_rows, rows_each = ceil_div<u32>(rows, THREADS);
  const int first = min(threadIdx.x * rows_each, rows), count = min(rows_each, rows - first);
  wait_for_inputs();
  allow_next_kernel();

  Cost own = 0, dearest = 0, total;
  for (int i = 0; i < count; ++i) {
    const Cost cost = units_of(params, first + i).cost();
    own += cost, dearest = max(dearest, cost);
  }
  starts[threadIdx.x] = block::inclusive_sum(warp_costs, own, total) - own;
  const Cost share = ceil_div<Cost>(total, params.workers), slack = max(share / 16, Cost{LEAST_CUT});
  // Rows that are alike need no cuts if they go round nearly evenly.
  const Cost rows_a_worker = ceil_div<u32>(rows, params.workers);
  const bool is_even = !__syncthreads_or(dearest * rows_a_worker > share + slack);

  for (int worker = threadIdx.x; worker <= params.workers; worker += THREADS) {
    const Cost spent = worker * share;
    int owner = 0;
#pragma unroll
    for (int step = THREADS / 2; step > 0; step /= 2) owner += starts[owner + step] <= spent ? step : 0;
    const int row = min(static_cast<u32>(owner) * rows_each, rows);
    scratch_of(params).boundaries[worker] = is_even
                                                ? Boundary{static_cast<int>(min(worker * rows_a_worker, Cost{rows}))}
                                                : boundary_at(params, row, spent - starts[owner], slack);
  }
}
