// logits[t, p] = scale(p) * sum_h weights[t, h] * relu(q[t, h] . key(p)), for fp8 queries and keys.
//
// Each block takes an equal share of all the (row group, key tile) pairs (plan.cuh). It keeps a group's queries in
// shared memory while its warpgroups stream tiles of 128 keys into registers (staging.cuh), and a tile then meets every
// row of the group in passes of 64 (row, head) pairs (score.cuh). Up to three passes a tile, reading the keys bounds
// the kernel; from five, the tensor cores do.
#include "sm90/logits/score.cuh"

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For a hint only. It bypasses L1, where a value that the previous kernel has yet to write would linger.
INLINE int peek(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

// The plan needs the lengths, then the table, before the first key can be asked for. Meanwhile memory would idle, so
// warps begin by asking L2 for those inputs and for the first keys of each request. Hints are safe even while the
// previous kernel still writes the data.
INLINE void prefetch_inputs(const Params& params, int warp) {
  const BatchView& batch = params.batch;
  const u32 number = warp * gridDim.x + blockIdx.x, mask = (1u << params.request_bits) - 1;
  const u32 request = number & mask, position = (number >> params.request_bits) * params.prefetch_keys;
  Location first = {-1, 0};
  int length = 0;
  if (params.prefetch_keys && request < batch.num_requests && position < batch.limit) {
    const Location logical = split_by_page(batch, position);
    first = {peek(batch.table + request * batch.table_stride + logical.page), logical.offset};
    length = peek(batch.lengths + (batch.compress_ratio ? request : request * batch.rows_each));
  }

  const u32 line = lane_index() * gridDim.x + blockIdx.x;
  if (warp == 0 && batch.table) {
    const u32 column = (line >> params.request_bits) * 32;
    if ((line & mask) < batch.num_requests && column <= split_by_page(batch, batch.limit - 1).page) {
      prefetch(batch.table + (line & mask) * batch.table_stride + column);
    }
  } else if (warp == 1 && line / HEADS < params.end_row - params.first_row && line % HEADS < params.heads) {
    const int row = params.first_row + line / HEADS, head = line % HEADS;
    prefetch(params.q + row * params.q_row_stride + head * params.q_head_stride);
    if (head % 16 == 0) prefetch(params.weights + row * params.weights_stride + head);
  } else if (warp == 2 && line * 32 < (batch.compress_ratio ? batch.num_requests : batch.num_rows)) {
    prefetch(batch.lengths + line * 32);
  } else if (warp == 3 && batch.bounds && line * 32 <= batch.num_requests) {
    prefetch(batch.bounds + line * 32);
  }

  const bool is_needed = static_cast<i64>(max(position, params.skipped_length)) * max(batch.compress_ratio, 1) < length;
  if (is_needed && static_cast<u32>(first.page) < batch.num_pages && lane_index() == 0) {
    const u8* const keys = params.keys + first.page * params.key_page_stride + first.offset * params.key_stride;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(keys), "r"(params.prefetch_keys * params.dim));
    const u8* const scales = params.scales + first.page * params.scale_page_stride + first.offset * params.scale_stride;
#pragma unroll
    for (int key = 0; key < 64; key += 16) {
      if (key < params.prefetch_keys) prefetch(scales + key * params.scale_stride);
    }
  }
}

INLINE void score_share(const Params& params, Shared& shared, int warp) {
  Cursor cursor = plan_share(params, shared.plan);
  if (__all_sync(FULL_WARP, cursor.budget == 0)) return;
  const u64 policy = params.keys_reused ? evict_normal_policy() : evict_first_policy();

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
    if (turn == 0) {
      async_proxy_fence();
      __syncthreads();
    }
    Keys keys;
    if (step.position >= 0) read_keys(keys, shared, stage, warp);
    __syncwarp();
    if (turn >= -STAGES) copy_keys(params, next, shared, stage, warp, policy);
    next = look_up_next(params, cursor, shared, warp);
    if (turn >= 0 && is_new) {
      wait_for_copies<1>();
      async_proxy_fence();
      __syncthreads();
    }
    if (step.position >= 0) score_tile(params, shared, step, keys);
  }
}

// Writes -inf from each row's length to the width. When rows are few, several warps share one.
INLINE void clean_rows(const Params& params, int warp) {
  const u32 rows = params.end_row - params.first_row, warps = gridDim.x * WARPS, parts = max(warps / rows, 1u);
  for (u32 item = warp * gridDim.x + blockIdx.x; item < rows * parts; item += warps) {
    const int row = item / parts, part = item % parts;
    const u64 first = reinterpret_cast<u64>(params.out) + row * params.out_stride;
    const u64 begin = first + static_cast<u64>(view_row(params.batch, params.first_row + row).length) * OUT_BYTES;
    const u64 end = first + params.clean_width * OUT_BYTES;
    for (u64 at = (begin & ~15ull) + (part * 32 + lane_index()) * 16; at < end; at += parts * 512) {
      if (at >= begin && at + 16 <= end) {
        *reinterpret_cast<uint4*>(at) = {MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY};
      } else {
#pragma unroll 1
        for (u64 cell = max(at, begin); cell < min(at + 16, end); cell += OUT_BYTES) {
          store_cell(cell, MINUS_INFINITY, true);
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    indexer_logits(const __grid_constant__ Params given) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher allots less than Shared");
  const int warp = warp_index();
  Params params = given;
  if (REGULAR) {
    params.batch.bounds = params.batch.starts = nullptr;
    params.first_row = params.keys_reused = 0;
    params.dim = params.key_stride = ROW_BYTES, params.scale_stride = 4;
    __builtin_assume(params.batch.table != nullptr && params.batch.page_shift >= 0 && params.num_groups > 0);
  }
  if (params.num_groups) prefetch_inputs(params, warp);
  wait_for_inputs();
  allow_next_kernel();
  if (params.num_groups) score_share(params, *reinterpret_cast<Shared*>(memory), warp);
  if (params.clean_width) clean_rows(params, warp);
}
