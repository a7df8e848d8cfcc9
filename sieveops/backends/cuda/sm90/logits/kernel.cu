// logits[t, p] = scale(p) * sum_h weights[t, h] * relu(q[t, h] . key(p)), for fp8 queries and keys.
//
// Each block takes an equal share of all the (row group, key tile) pairs (plan.cuh). It keeps a group's queries in
// shared memory while its warpgroups stream tiles of 128 keys into registers (staging.cuh), and a tile then meets every
// row of the group in passes of 64 (row, head) pairs (score.cuh). Up to three passes a tile, reading the keys bounds
// the kernel; from five, the tensor cores do.
#include "sm90/logits/score.cuh"

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Lengths, table and queries are read one after another, each read waiting for the last. Asking L2 for them all at
// once shortens that chain, and is safe even while the previous kernel writes them.
INLINE void prefetch_small_inputs(const Params& params) {
  const BatchView& batch = params.batch;
  const u32 line = threadIdx.x % 32 * gridDim.x + blockIdx.x, rows = params.end_row - params.first_row;
  const int job = threadIdx.x / 32;
  if (job == 0 && batch.table) {
    const u32 lines_each = split_by_page(batch, batch.limit - 1).page / 32 + 1;
    const u32 request = params.first_request + line / lines_each;
    if (request < batch.num_requests) prefetch(batch.table + request * batch.table_stride + line % lines_each * 32);
  } else if (job == 1 && line / HEADS < rows && line % HEADS < params.heads) {
    const int row = params.first_row + line / HEADS, head = line % HEADS;
    prefetch(params.q + row * params.q_row_stride + head * params.q_head_stride);
    if (head % 16 == 0) prefetch(params.weights + row * params.weights_stride + head);
  } else if (job == 2 && line * 32 < (batch.compress_ratio ? batch.num_requests : batch.num_rows)) {
    prefetch(batch.lengths + line * 32);
  } else if (job == 3 && batch.bounds && line * 32 <= batch.num_requests) {
    prefetch(batch.bounds + line * 32);
  }
}

INLINE void score_share(const Params& params, Shared& shared, int warp) {
  Cursor cursor = plan_share(params, shared.plan);
  if (__all_sync(FULL_WARP, cursor.budget == 0)) return;
  const u64 policy = params.keys_reused || !EVICT ? evict_normal_policy() : evict_first_policy();

  // Each turn looks up one tile, copies the one before and scores the one copied STAGES turns ago. The first turns
  // only fill this pipeline; sharing the loop keeps the code small, which a short launch must fetch from memory.
  Lookup next = {};
  int staged_row = -1;
#pragma unroll 1
  for (int turn = -STAGES - 1, stage = STAGES - 1;; turn = min(turn + 1, 1), stage = stage + 1 < STAGES ? stage + 1 : 0) {
    Step step = {next.row, next.rows, -1};
    int request = next.request;
    if (turn >= 0) {
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      step = shared.steps[stage][warp], request = shared.requests[stage][warp];
    }
    // Branches that the compiler knows to be uniform let it keep wgmma's descriptors in uniform registers.
    step.row = __shfl_sync(FULL_WARP, step.row, 0), step.position = __shfl_sync(FULL_WARP, step.position, 0);
    const bool has_step = turn >= 0 || turn == -STAGES, is_new = has_step && step.row != staged_row;
    if (has_step && step.row < 0) return;
    if (is_new) {
      __syncthreads();
      copy_queries(params, request, step.row, step.rows, shared);
      commit_copies();
      staged_row = step.row;
    }
    Keys keys;
    if (step.position >= 0) read_keys(keys, shared, stage, warp);
    __syncwarp();
    if (turn >= -STAGES) copy_keys(params, next, shared, stage, warp, policy);
    next = look_up_next(params, cursor, shared, warp);
    if (turn == 0 || (turn > 0 && is_new)) {
      if (is_new) wait_for_copies<1>();
      async_proxy_fence();
      __syncthreads();
    }
    if (step.position >= 0) score_tile(params, shared, step, keys);
  }
}

// Writes -inf from each row's length to the width. When rows are few, several warps share one.
INLINE void clean_rows(const Params& params, int warp) {
  constexpr u32 PATTERN = Output::OUTPUT == Output::fp32 ? 0xff800000 : Output::OUTPUT == Output::bf16 ? 0xff80ff80 : 0xfc00fc00;
  const u32 rows = params.end_row - params.first_row, warps = gridDim.x * WARPS, parts = max(warps / rows, 1u);
  for (u32 item = warp * gridDim.x + blockIdx.x; item < rows * parts; item += warps) {
    const int row = item / parts, part = item % parts;
    const u64 first = reinterpret_cast<u64>(params.out) + row * params.out_stride * OUT_BYTES;
    const u64 begin = first + static_cast<u64>(view_row(params.batch, params.first_row + row).length) * OUT_BYTES;
    const u64 end = first + params.clean_width * OUT_BYTES;
    for (u64 at = (begin & ~15ull) + (part * 32 + lane_index()) * 16; at < end; at += parts * 512) {
      if (at >= begin && at + 16 <= end) {
        *reinterpret_cast<uint4*>(at) = {PATTERN, PATTERN, PATTERN, PATTERN};
      } else {
#pragma unroll 1
        for (u64 cell = max(at, begin); cell < min(at + 16, end); cell += OUT_BYTES) {
          store_logit(reinterpret_cast<u8*>(cell), 0, false);
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    indexer_logits(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) == SHARED_BYTES, "the launcher's sum differs from Shared");
  const int warp = warp_index();
  if (PREFETCH && params.num_groups) prefetch_small_inputs(params);
  wait_for_inputs();
  allow_next_kernel();
  if (params.num_groups) score_share(params, *reinterpret_cast<Shared*>(memory), warp);
  if (params.clean_width) clean_rows(params, warp);
}
