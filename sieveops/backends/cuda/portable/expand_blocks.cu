// expand_blocks: the positions of a row's blocks that lie under its length, in order and with no gaps, then -1.
//
// A block of threads takes one row, and each thread one of its blocks. A scan of their sizes places them. A decode step
// costs one round trip to memory and two barriers.
#include "include/block.cuh"

constexpr int SMALL_BLOCK = 8;  // a thread writes such a block alone, and its warp a larger one

struct Params {
  const int *blocks, *lengths;
  int* out;
  i64 blocks_stride, out_stride;
  int count, block_size, width, tail;
};

extern "C" __global__ __launch_bounds__(THREADS) void expand_blocks(const __grid_constant__ Params params) {
  __shared__ u32 totals[2][THREADS / 32];  // passes alternate, so that one barrier a pass is enough
  const int* const blocks = params.blocks + blockIdx.x * params.blocks_stride;
  int* const out = params.out + blockIdx.x * params.out_stride;
  wait_for_inputs();
  allow_next_kernel();

  const u32 count = params.count, block_size = params.block_size;
  int listed = threadIdx.x < count ? blocks[threadIdx.x] : -1;
  const u32 length = max(params.lengths[blockIdx.x], 0), unfinished = length / block_size;
  u32 written = 0;
  bool lists_tail = false;
  for (u32 start = 0, side = 0; start < count; start += THREADS, side ^= 1) {
    if (start > 0) listed = start + threadIdx.x < count ? blocks[start + threadIdx.x] : -1;
    const u32 first = listed * block_size,
              size = static_cast<u32>(listed) <= unfinished ? min(length - first, block_size) : 0;
    const u32 through = warp::inclusive_sum(size);
    const block::Sums<u32> sums = block::sum_over_warps(totals[side], through);
    const u32 place = written + sums.before + through - size;
    if (block_size <= SMALL_BLOCK) {
      for (u32 i = 0; i < size; ++i) out[place + i] = first + i;
    } else {
      for (u32 owners = __ballot_sync(FULL_WARP, size > 0); owners; owners &= owners - 1) {
        const auto of_owner = [&](u32 value) { return __shfl_sync(FULL_WARP, value, __ffs(owners) - 1); };
        const u32 its_first = of_owner(first), its_size = of_owner(size), its_place = of_owner(place);
        for (u32 i = lane_index(); i < its_size; i += 32) out[its_place + i] = its_first + i;
      }
    }
    written += sums.total;
    lists_tail |= listed == unfinished;
  }
  const u32 tail = __syncthreads_or(lists_tail) || !params.tail ? 0 : length % block_size;
  for (u32 i = threadIdx.x; i < params.width - written; i += THREADS) {
    out[written + i] = i < tail ? static_cast<int>(unfinished * block_size + i) : -1;
  }
}
