// The two value warpgroups: each sums half of the output's dimensions, and refills the stages that it has used.
#pragma once
#include "sm90/attention/many_heads/merge.cuh"
#include "sm90/attention/many_heads/producer.cuh"

INLINE float2 await_factors(Shared& shared, const PipelineState& pipeline) {
  mbarrier::wait(shared.weights_ready[pipeline.stage], pipeline.parity);
  return shared.factors[pipeline.stage][threadIdx.x % 128 / 4];
}

// A task's first tile replaces the sums.
INLINE void issue_values(float (&sums)[128], u32 stage, float2 factors, bool adds, int half) {
  if (__any_sync(FULL_WARP, adds && (factors.x != 1.0f || factors.y != 1.0f)))
    rescale_by_head(sums, {factors.x, factors.y});
  const u64 weights = panel_descriptor(stage + PANEL_OFFSET);
  const u64 values =
      wgmma::descriptor(stage + half * GROUP_BYTES / 2, ATOM_BYTES, GROUP_BYTES, wgmma::Swizzle::bytes128);
  registers::fence(sums);
  wgmma::fence();
#pragma unroll
  for (int step = 0; step < 4; ++step)
    wgmma::m64n256k16<OPERAND>(sums, weights + step * 2, values + step * (2 * GROUP_BYTES / 16), adds || step > 0);
  wgmma::commit();
}

// What the pipeline holds, from the stage that was just left (-1) over the present one (0) to the newest.
struct StageContents {
  u32 bits = 0;

  INLINE Load operator[](int age) const { return static_cast<Load>(bits >> 2 * (age + 1) & 3); }
  INLINE void push(Load load) { bits = bits >> 2 | load << 2 * STAGES; }
};

INLINE void sum_values(const Params& params, Shared& shared, int warp) {
  float sums[128] = {};  // undefined ones would make ptxas 12.8 serialise the wgmmas
  Producer producer(params);
  StageContents held;
  u32 summed_id = producer.task_id;
  u32 shifts = 0;  // of the last two loads
  // The first round of the pipeline only fills it, and the first queries are already on their way.
#pragma unroll 1
  for (PipelineState pipeline = {STAGES, 0, 1};; pipeline.advance()) {
    const u32 stage = shared_address(shared.stages[pipeline.stage]);
    // Widened keys are handed over behind this stage's product, which their scores would otherwise delay.
    const auto release = [&] {
      if (QUANTIZED && held[1] == KEYS)
        mbarrier::arrive(shared.full[pipeline.stage == STAGES - 1 ? 0 : pipeline.stage + 1]);
    };
    if (held[0] == QUERIES) {
      release();
      if (is_split(params) && held[-1] == KEYS) break;
      const float2 factors = await_factors(shared, pipeline);
      if (held[-1] == KEYS) {
        write_sums(params, task_at(params, summed_id), stage, sums, factors, warp);
        if (!is_task(params, summed_id += task_step())) return;
      }
    }
    if (held[0] == KEYS) {
      const float2 factors = await_factors(shared, pipeline);
      issue_values(sums, stage, factors, held[-1] == KEYS, warp / 4);
      release();
    }

    // The next load is prepared while the tensor cores work.
    const Load load = producer.load;
    KeyAddress address = {};
    if (load == KEYS) address = producer.find_key(params, shared.ranges);
    producer.advance(params, shared.ranges, warp * 8 + lane_index() % 8);
    const Records records = spread_records(address);
    const u32 seen = __ballot_sync(FULL_WARP, address.record != nullptr);
    if (lane_index() == 0) shared.seen[pipeline.stage][warp] = seen;
    wgmma::wait<0>();
    registers::fence(sums);
    block::sync(VALUE_BARRIER, 32 * VALUE_WARPS);

    if (load == KEYS && QUANTIZED) fetch_quantized_keys(records, address, stage, warp);
    else if (load == KEYS) fetch_plain_keys(records, stage, warp);
    else if (producer.load == KEYS && held.bits) fetch_queries(params, producer.task, stage, warp);
    if (load == QUERIES || (load == KEYS && !QUANTIZED)) {
      if (!QUANTIZED && lane_index() == 0) mbarrier::arrive(shared.full[pipeline.stage]);  // publishes `seen`
      mbarrier::arrive_after_copies(shared.full[pipeline.stage]);
    }
    if constexpr (QUANTIZED) {
      copy::commit();
      shifts = shifts << 16 | shifts_of(records, address.is_fp4);
      if (held[2] == KEYS) {
        copy::wait<1>();
        widen_keys(shared_address(shared.stages[pipeline.previous()]), warp, shifts >> 16);
      }
    }
    held.push(load);
  }
  send_sums(params, task_at(params, summed_id), shared, sums, warp);
}
