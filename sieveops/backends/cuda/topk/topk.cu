// Each row's best k positions, exactly, in ascending order.
//
// A cluster takes a row and splits its true length among as many of its blocks as that is worth (plan.cuh). A sample
// brackets the k-th best (sample.cuh). A block then holds either all of its part (copy.cuh) or, of a longer one, the
// scores that reach the bracket (filter.cuh), and one histogram across the bracket settles the picks (histogram.cuh).
// Rows that it does not settle take more rounds (rounds.cuh). Many rows are bound by reading them once, and few by the
// latency of these steps.
//
// The blocks that split a row are its team. Within a block, steps are parted by `__syncthreads`. Between blocks:
//
//   barrier                who arrives                                    who waits
//   the cluster's          every thread, once the barriers are set up     every thread, before its first send
//   one_pass.counts_sent   bytes of each block's histogram; thread 0      every thread
//   one_pass.members_sent  bytes of the others' members; thread 0         every thread
//   cutoff.counts_sent     bytes of each block's histogram; thread 0      warp 0, each round
//   cutoff.members_sent    bytes of all members, or ranges; thread 0      every thread, each round
#include "topk/usual_path.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2) topk(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 memory[];
  static_assert(sizeof(Storage) <= STORAGE_BYTES, "the launcher allots less than Storage");
  Storage& storage = *static_cast<Storage*>(__cvta_shared_to_generic(warp::uniform(shared_address(memory))));
  const Extent extent = extent_ahead(params, storage);
  const u32 progress = select_as_planned(params, storage, extent);
  if (UNLIKELY(progress != DONE)) select_in_rounds(params, storage, settled_extent(params, extent), progress);
}
