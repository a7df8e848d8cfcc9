// place_requests: gives room in the scratch to each request whose keys are read often enough to be worth widening once.
//
// One block, with a thread for each request. Latency bounds it.
#include "include/block.cuh"
#include "sm90/attention/prefill/placement.cuh"

struct Params {
  BatchView batch;
  Placement placement;
  int capacity;  // in keys
  int width;     // of the indices
  float fewest_rows_a_key;
};

// A whole warp calls it for a request of a batch with a table. It is 0 for one that is not worth widening.
INLINE int keys_to_widen(const Params& params, int request) {
  const BatchView& batch = params.batch;
  const RequestRows rows = rows_of_request(batch, request);
  const int first = min(max(rows.first, 0), batch.num_rows), end = min(max(rows.end, first), batch.num_rows);
  int longest = 0;
#pragma unroll 4
  for (int row = (batch.compress_ratio ? max(first, end - 1) : first) + lane_index(); row < end; row += 32)
    longest = max(longest, length_of_row(batch, request, rows, row));
  longest = __reduce_max_sync(FULL_WARP, longest);
  const float reads = static_cast<float>(end - first) * min(params.width, longest);
  return longest <= params.capacity && reads >= params.fewest_rows_a_key * longest ? longest : 0;
}

extern "C" __global__ __launch_bounds__(THREADS) void place_requests(const __grid_constant__ Params params) {
  __shared__ int lengths[THREADS], total;
  __shared__ u32 slots[THREADS / 32];
  const Placement& placement = params.placement;
  wait_for_inputs();
  allow_next_kernel();
  for (int request = warp_index(); request < placement.requests; request += THREADS / 32) {
    const int length = params.batch.table ? keys_to_widen(params, request) : params.batch.num_slots;
    if (lane_index() == 0) lengths[request] = length;
  }
  if (threadIdx.x == 0) total = *placement.has_hole = 0;
  __syncthreads();
  const u32 length = threadIdx.x < placement.requests ? lengths[threadIdx.x] : 0, in_warp = warp::inclusive_sum(length);
  const int end = block::sum_over_warps(slots, in_warp).before + in_warp;
  const bool is_placed = length > 0 && end <= params.capacity;
  if (is_placed) atomicMax(&total, end);
  __syncthreads();
  if (threadIdx.x >= placement.requests) return;
  placement.firsts[threadIdx.x] = is_placed ? end - static_cast<int>(length) : -1;
  placement.ends[threadIdx.x] = min(end, total);
}
