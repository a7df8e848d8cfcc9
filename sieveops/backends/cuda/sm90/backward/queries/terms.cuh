// The term warpgroup: a task ahead of the others, it works out each head's delta and the terms that follow from it.
#pragma once
#include "include/memory.cuh"
#include "include/warp.cuh"
#include "sm90/backward/queries/shared.cuh"

// Over a quad.
INLINE float delta_of(const Params& params, int row, int head) {
  const auto chunks_of = [&](const Vectors& vectors) {
    return reinterpret_cast<const uint4*>(vectors.at(row, head)) + lane_index() % 4;
  };
  const auto widened = [](uint4 chunk) { return codec::decode({{chunk.x, chunk.y, chunk.z, chunk.w}}, OPERAND); };
  const uint4 *outputs = chunks_of(params.output), *gradients = chunks_of(params.grad_output);
#pragma unroll
  for (int chunk = 0; chunk < VALUE_DIM / codec::CHUNK; chunk += 32)  // a quad asks for four lines at a time
    memory::prefetch(outputs + chunk + lane_index() % 4 * 7),
        memory::prefetch(gradients + chunk + lane_index() % 4 * 7);
  float delta = 0.0f;
#pragma unroll 4
  for (int chunk = 0; chunk < VALUE_DIM / codec::CHUNK; chunk += 4) {
    const codec::Floats output = widened(outputs[chunk]), gradient = widened(gradients[chunk]);
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < codec::CHUNK; ++i) sum = fmaf(output.at[i], gradient.at[i], sum);
    delta += sum;
  }
  return warp::quad_sum(delta);
}

INLINE HeadTerms terms_of(const Params& params, int row, int head, float delta) {
  const float lse = params.lse[row * params.lse_stride + head];
  const float through_lse = params.grad_lse ? params.grad_lse[row * params.grad_lse_stride + head] : 0.0f;
  const float sink_lead = params.sink ? params.sink[head] - lse : -infinity(), lesser = expf(-fabsf(sink_lead));
  const float share = (sink_lead > 0.0f ? lesser : 1.0f) * fast_reciprocal(1.0f + lesser);
  if (lse == -infinity()) return {infinity()};
  return {lse * LOG2_E, share, params.scale * share, params.scale * (through_lse - share * delta)};
}

INLINE void work_out_terms(const Params& params, Shared& shared, int thread) {
  u32 parity = 1;
  for (Task task(params); task.exists(); task.advance(params), parity ^= 1) {
    const int head = task.first_head + thread / 4;
    const float delta = delta_of(params, task.row, min(head, params.heads - 1));
    HeadTerms terms = {infinity()};
    if (head < params.heads && thread % 4 == 0) {
      params.delta[task.row * params.heads + head] = delta;
      terms = terms_of(params, task.row, head, delta);
    }
    mbarrier::wait(shared.terms_taken, parity);
    if (thread % 4 == 0) shared.terms[thread / 4] = terms;
    mbarrier::arrive(shared.terms_ready);
  }
}
