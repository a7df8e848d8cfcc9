// query_gradients: for 32 heads of a row at a time, the queries' gradients, delta, and the factors of the keys'.
//
// A block has an SM to itself, and takes task after task. A task's heads pass through the same three stages as its
// keys, so the next one loads while the last one ends. Bound about equally by the gather and by shared memory.
//
//   barrier          who arrives                                           who waits
//   full[stage]      producer warps, once their copies are in              score warps
//   empty[stage]     score warps, done with heads; sum warps, with keys    producer warps
//   terms_ready      term warps                                            score warps
//   terms_taken      score warps                                           term warps
//   factors_ready    score warps                                           sum warps
//   factors_taken    sum warps                                             score warps
//   SUM_BARRIER      sum warps, before and after they turn their sums      sum warps
#include "sm90/backward/queries/producer.cuh"
#include "sm90/backward/queries/scores.cuh"
#include "sm90/backward/queries/sums.cuh"
#include "sm90/backward/queries/terms.cuh"

extern "C" __global__ __launch_bounds__(4 * WARPGROUP, 1) void query_gradients(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x < STAGES) {
    mbarrier::init(shared.full[threadIdx.x], WARPGROUP);
    mbarrier::init(shared.empty[threadIdx.x], WARPGROUP);
  }
  if (threadIdx.x == 0) {
    mbarrier::init(shared.factors_ready, WARPGROUP), mbarrier::init(shared.factors_taken, WARPGROUP);
    mbarrier::init(shared.terms_ready, WARPGROUP), mbarrier::init(shared.terms_taken, WARPGROUP);
  }
  __syncthreads();
  wait_for_inputs();
  allow_next_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    registers::grow<224>();
    score(params, shared, warp);
  } else if (warp < 8) {
    registers::grow<192>();
    sum_gradients(params, shared, warp - 4);
  } else if (warp < 12) {
    registers::shrink<40>();
    produce(params, shared, threadIdx.x % WARPGROUP);
  } else {
    registers::shrink<56>();
    work_out_terms(params, shared, threadIdx.x % WARPGROUP);
  }
}
