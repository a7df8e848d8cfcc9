// The two value warpgroups: each sums half of the output's dimensions, and refills the stages that it has used.
#pragma once
#include "sm90/attention/many_heads/fill.cuh"
#include "sm90/attention/many_heads/merge.cuh"
#include "sm90/attention/many_heads/wgmma.cuh"

INLINE float2 await_factors(Shared& shared, const Ring& ring) {
  await(shared.scored[ring.stage], ring.parity);
  return shared.factors[ring.stage][threadIdx.x % 128 / 4];
}

// A task's first tile replaces the sums.
INLINE void issue_values(float (&sums)[128], u32 stage, float2 factors, bool adds, int half) {
  if (__any_sync(FULL_WARP, adds && (factors.x != 1.0f || factors.y != 1.0f)))
    rescale_by_head(sums, {factors.x, factors.y});
  const u64 weights = panel_descriptor(stage + PANEL_OFFSET);
  const u64 values = matrix_descriptor(stage + half * GROUP_BYTES / 2, ATOM_BYTES, GROUP_BYTES, Swizzle::bytes128);
  pin_registers(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step)
    weigh_values(sums, weights + step * 2, values + step * (2 * GROUP_BYTES / 16), adds || step > 0);
  wgmma_commit();
}

// What the ring holds, from the stage that was just left (-1) over the present one (0) to the newest.
struct Contents {
  u32 bits = 0;

  INLINE Load operator[](int age) const { return static_cast<Load>(bits >> 2 * (age + 1) & 3); }
  INLINE void push(Load load) { bits = bits >> 2 | load << 2 * STAGES; }
};

INLINE void sum_values(const Params& params, Shared& shared, int warp) {
  float sums[128];
  Loader loader(params);
  Contents held;
  u32 summed_task = loader.task;
  u32 shifts = 0;  // of the last two loads
  // The first round of the ring only fills it, and the first queries are already on their way.
#pragma unroll 1
  for (Ring ring = {STAGES, 0, 1};; ring.advance()) {
    const u32 stage = shared_address(shared.stages[ring.stage]);
    // Widened keys are handed over behind this stage's product, which their scores would otherwise delay.
    const auto release = [&] {
      if (QUANTIZED && held[1] == KEYS) arrive(shared.filled[ring.stage == STAGES - 1 ? 0 : ring.stage + 1]);
    };
    if (held[0] == QUERIES) {
      release();
      if (params.splits > 1 && held[-1] == KEYS) break;
      const float2 factors = await_factors(shared, ring);
      if (held[-1] == KEYS) {
        write_sums(params, work_of_task(params, summed_task), stage, sums, factors, warp);
        if (!is_task(params, summed_task += gridDim.x)) return;
      }
    }
    if (held[0] == KEYS) {
      const float2 factors = await_factors(shared, ring);
      issue_values(sums, stage, factors, held[-1] == KEYS, warp / 4);
      release();
    }

    // The next load is prepared while the tensor cores work.
    const Load load = loader.load;
    KeyAddress address = {};
    if (load == KEYS) address = loader.find_key(params, shared.shares);
    loader.advance(params, shared.shares, warp * 8 + lane_index() % 8);
    const Records records = spread_records(address);
    const u32 seen = __ballot_sync(FULL_WARP, address.record != nullptr);
    if (lane_index() == 0) shared.seen[ring.stage][warp] = seen;
    wgmma_wait<0>();
    pin_registers(sums);
    named_sync(VALUE_BARRIER, 32 * VALUE_WARPS);

    if (load == KEYS && QUANTIZED) fetch_quantized_keys(records, address, stage, warp);
    else if (load == KEYS) fetch_plain_keys(records, stage, warp);
    else if (loader.load == KEYS && held.bits) fetch_queries(params, loader.work, stage, warp);
    if (load == QUERIES || (load == KEYS && !QUANTIZED)) {
      if (!QUANTIZED && lane_index() == 0) arrive(shared.filled[ring.stage]);  // publishes `seen`
      arrive_after_copies(shared_address(&shared.filled[ring.stage]));
    }
    if constexpr (QUANTIZED) {
      copies_commit();
      shifts = shifts << 16 | shifts_of(records);
      if (held[2] == KEYS) {
        copies_wait<1>();
        widen_keys(shared_address(shared.stages[ring.previous()]), warp, shifts >> 16);
      }
    }
    held.push(load);
  }
  send_sums(params, work_of_task(params, summed_task), shared, sums, warp);
}
