// route_rows: decides which rows read widened keys, and says where theirs begin. One block; latency bounds it.
#include "sm90/attention/prefill/placement.cuh"
#include "sm90/attention/prefill/route.cuh"

struct Params {
  BatchView batch;
  Placement placement;
  Routes routes;
  int* starts;
  TimeModel widened, direct;
  int width;  // of the indices
};

extern "C" __global__ __launch_bounds__(THREADS) void route_rows(const __grid_constant__ Params params) {
  const BatchView& batch = params.batch;
  wait_for_inputs();
  allow_next_kernel();
  const bool has_hole = *params.placement.has_hole;
  deal(params.routes, 0, [&](int row) {
    const int request =
        batch.bounds ? count_up_to(batch.bounds + 1, batch.num_requests - 1, row) : row / batch.rows_each;
    const int keys = min(length_of_row(batch, request, rows_of_request(batch, request), row), params.width);
    const int first = params.starts[row] = params.placement.firsts[batch.table ? request : 0];
    // An empty row may go either way, and so does not cost the direct kernel a wave.
    const bool is_served = keys == 0 || (first >= 0 && !has_hole);
    return Costs{is_served ? params.widened.of(keys) : infinity(), params.direct.of(max(keys, 1))};
  });
}
