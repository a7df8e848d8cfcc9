// Sparse attention for 64 heads a block, on wgmma. A block has an SM to itself.
//
// One warpgroup scores tiles of 64 keys and runs the softmax. Two more hold half of the output each, and refill a ring
// of three stages. The queries pass through the ring too, so a block's next row loads while its last one ends.
// Bound by the tensor cores for 16-bit caches, and for fp8 by the value warps' turn of product, copy and widening.
#include "sm90/attention/many_heads/scores.cuh"
#include "sm90/attention/many_heads/values.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_many_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Work work = work_of_task(params, first_task(params));
  const int warp = warp_index();
  if (warp < 8) prefetch_inputs<HEADS, 8 * 32>(params, work);
  if (warp == 7 && lane_index() < STAGES) {
    barrier_init(shared_address(&shared.filled[lane_index()]), 32 * VALUE_WARPS + (QUANTIZED ? 0 : VALUE_WARPS));
    barrier_init(shared_address(&shared.scored[lane_index()]), 32 * SCORE_WARPS);
  }
  if (params.splits > 1 && threadIdx.x == 8 * 32) expect_deliveries(params, work, shared);
  wait_for_inputs();
  allow_next_kernel();
  if (warp >= SCORE_WARPS) fetch_queries(params, work, shared_address(shared.stages[0]), warp - SCORE_WARPS);
  else if (warp >= 2) prefetch_first_tile(params, work, threadIdx.x - TILE);
  else find_share(params, first_task(params), warp, shared.shares[0]);
  __syncthreads();
  if (warp < SCORE_WARPS) {
    grow_registers<184>();
    score_tasks(params, shared, warp);
  } else {
    shrink_registers<160>();
    sum_values(params, shared, warp - SCORE_WARPS);
  }
  if (params.splits > 1) add_up_pieces(params, work, shared, warp);
}
