// Sets each long row's gate from its sample, and empties its list. A warp takes a row.
//
// The number of sampled keys among a row's best n varies no more than a Poisson count, whatever the scores, and its
// square root has a deviation of a half. The gate is the sample whose rank lies `margin` above that root for n = k, so
// it almost always passes k keys. The host chooses a stride at which it almost never passes more than a list holds.
// Only speed depends on either.
#include "include/batch.cuh"
#include "sm90/shortlist/lists.cuh"
#include "topk/cutoff.cuh"

struct GateParams {
  BatchView batch;
  Shortlists lists;
  const float* slots;
  int first_row, rows;
  float margin;
};

constexpr int HELD = 8;   // of its best samples by a lane; dropping others can only lower the gate
constexpr int BATCH = 8;  // loads in flight
constexpr float HIGH_MARGIN = 1.8f;

// The samples of the positions that a row is not bound to keep.
struct Samples {
  const float* scores;
  int begin, end;

  INLINE int key(int index) const { return key_of(index < end ? fmaxf(scores[index], -infinity()) : -infinity()); }
};

// Each lane's best, in falling order. Lanes take turns by a hash, so that no period gives one of them all the best.
INLINE void hold_best(const Samples& samples, int (&held)[HELD]) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) held[i] = -INFINITE_KEY;
#pragma unroll 1
  for (int first = samples.begin; first < samples.end; first += 32 * BATCH) {
    int keys[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 index = first + 32 * i;
      keys[i] = samples.key(index + (lane_index() ^ index * 0x9e3779b1u >> 27));
    }
#pragma unroll
    for (int key : keys) {
#pragma unroll
      for (int& best : held) {
        const int lower = min(best, key);
        best = max(best, key), key = lower;
      }
    }
  }
}

INLINE u32 count_reaching(const int (&held)[HELD], int key) {
  u32 count = 0;
#pragma unroll
  for (const int each : held) count_if(count, each >= key);
  return warp::sum(count);
}

// The key of this rank, from 1 for the best, or a lower one that agrees with it from bit `last_bit` up.
INLINE int key_at(const int (&held)[HELD], u32 rank, int last_bit) {
  u32 found = 0x80000000;
#pragma unroll 1
  for (int bit = 31; bit >= last_bit; --bit) {
    if (count_reaching(held, found ^ 1u << bit) >= rank) found ^= 1u << bit;
  }
  return max(static_cast<int>(found), -INFINITE_KEY);
}

// How many samples lie up to the `ties`-th that has this key, or a few more.
INLINE int end_of_ties(const Samples& samples, int key, int ties) {
#pragma unroll 1
  for (int first = samples.begin; first < samples.end; first += 32) {
    const u32 tied = __ballot_sync(FULL_WARP, samples.key(first + lane_index()) == key);
    const u32 too_few = __ballot_sync(FULL_WARP, __popc(tied << 31 - lane_index()) < ties);
    if (too_few != FULL_WARP) return first + __popc(too_few) + 1;
    ties -= __popc(tied);
  }
  return samples.end;
}

INLINE Gate choose_gate(const GateParams& params, int row, int length) {
  const Shortlists& lists = params.lists;
  const int stride = max(lists.strides[row], 1), kept_from = lists.kept_from(params.first_row + row, length);
  const Samples samples = {params.slots + static_cast<i64>(row) * lists.width,
                           static_cast<int>(ceil_div<u32>(lists.keep_first, stride)),
                           min(kept_from / stride, lists.width)};
  int held[HELD];
  hold_best(samples, held);

  // In a thinned sample the two margins may not both fit, and then they share what room there is.
  const float kept = fminf(static_cast<float>(length - kept_from) + lists.keep_first, lists.k);
  const float least = sqrtf(__fdividef(lists.k - kept, stride)),
              most = sqrtf(__fdividef(lists.capacity() - kept, stride));
  const float root = fminf(least + params.margin, (least + most) / 2), high_root = fmaxf(least - HIGH_MARGIN, 1);
  const u32 rank = root * root + 1;
  const int key = key_at(held, rank, 0), above = count_reaching(held, key + 1);
  Gate gate = {score_of(key), score_of(max(key - 1, -INFINITE_KEY)), 0x7fffffff};
  if (UNLIKELY(count_reaching(held, key) > rank))
    gate.early_end = min(static_cast<i64>(end_of_ties(samples, key, rank - above)) * stride, 0x7fffffffll);
  gate.high = score_of(key_at(held, high_root * high_root, 8));
  return gate;
}

extern "C" __global__ void __launch_bounds__(THREADS) set_gates(const __grid_constant__ GateParams params) {
  const int row = blockIdx.x * WARPS + warp_index();
  wait_for_inputs();
  allow_next_kernel();
  if (row >= params.rows) return;
  const int length = view_row(params.batch, params.first_row + row).length;
  const Gate gate = params.lists.is_long(length) ? choose_gate(params, row, length) : Gate{infinity(), infinity()};
  if (lane_index() == 0) {
    params.lists.gates[row] = gate, params.lists.counts[row] = 0;
    if (row == 0) *params.lists.failed = 0;
  }
}
