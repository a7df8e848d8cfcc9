// Sparse attention for 64 heads a block, on wgmma. A block has an SM to itself.
//
// The score warpgroup scores tiles of 64 keys and runs the softmax. Two value warpgroups hold half of the output each,
// and are also the producers of a pipeline of three stages. The queries pass through it too, so a block's next row
// loads while its last one ends.
// Bound by the tensor cores for 16-bit caches, and for fp8 by the value warps' round of product, copy and widening.
//
//   barrier               who arrives                                            who waits
//   full[stage]           value warps, once their copies are in and widened      score warps
//   weights_ready[stage]  score warps, with the weights or the queries taken     value warps
//   VALUE_BARRIER         value warps, done with a stage that they will refill   value warps
//   SCORE_BARRIER         score warps, done with the queries or a stage's rope   score warps
// and in a split row:
//   the cluster's         every thread, done with the stages                     every thread, before it sends
//   summaries_delivered   bytes from every block's score warps                   score warps
//   pieces_delivered      bytes from the other blocks; every thread              every thread
#include "sm90/attention/many_heads/scores.cuh"
#include "sm90/attention/many_heads/values.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_many_heads(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (has_no_task(params)) return;
  const Task task = task_at(params, first_task(params));
  const int warp = warp_index();
  if (warp < 8) prefetch_inputs<HEADS, 8 * 32>(params, task);
  if (warp == 7 && lane_index() < STAGES) {
    mbarrier::init(shared.full[lane_index()], 32 * VALUE_WARPS + (QUANTIZED ? 0 : VALUE_WARPS));
    mbarrier::init(shared.weights_ready[lane_index()], 32 * SCORE_WARPS);
  }
  if (is_split(params) && threadIdx.x == 8 * 32) expect_deliveries(params, task, shared);
  wait_for_inputs();
  allow_next_kernel();
  if (warp >= SCORE_WARPS) fetch_queries(params, task, shared_address(shared.stages[0]), warp - SCORE_WARPS);
  else if (warp >= 2) prefetch_first_tile(params, task, threadIdx.x - TILE);
  else find_range(params, first_task(params), warp, shared.ranges[0]);
  __syncthreads();
  if (warp < SCORE_WARPS) {
    registers::grow<184>();
    score_tasks(params, shared, warp);
  } else {
    registers::shrink<160>();
    sum_values(params, shared, warp - SCORE_WARPS);
  }
  if (is_split(params)) add_up_pieces(params, task, shared, warp);
}
