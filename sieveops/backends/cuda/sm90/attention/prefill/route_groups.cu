// route_groups: decides which groups of rows share their gather. One block; latency bounds it.
#include "sm90/attention/prefill/route.cuh"

struct Params {
  Routes routes;
  const Costs* costs;
  const int* widened_keys;  // how many must be widened first; null if none
  int* given_up;            // a flag for each group, which the attention kernel sets
  float microseconds_to_widen;
};

extern "C" __global__ __launch_bounds__(THREADS) void route_groups(const __grid_constant__ Params params) {
  wait_for_inputs();
  allow_next_kernel();
  for (int group = threadIdx.x; group < params.routes.items; group += THREADS) params.given_up[group] = 0;
  const float overhead = params.widened_keys ? *params.widened_keys * params.microseconds_to_widen : 0;
  deal(params.routes, overhead, [&](int group) { return params.costs[group]; });
}
