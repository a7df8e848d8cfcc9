// Each row's picks, from its slot. A block takes a row.
//
// A short row's logits go through top-k's own steps. A long row's shortlist is put in position order (order.cuh), and
// is then the same as a list that top-k's filter has made. A gate passes no position without all better ones, so a
// list that is whole and has k entries holds all the picks. Any other row is left to rescore.cu.
#include "sm90/shortlist/lists.cuh"
#include "sm90/shortlist/order.cuh"
#include "topk/usual_path.cuh"

struct FinishParams {
  Params picking;  // `scores` has the slots
  Shortlists lists;
  int resident_blocks;
};

INLINE void select_from_list(const FinishParams& params, Storage& storage, u32 length) {
  const Shortlists& lists = params.lists;
  wait_for_inputs();
  allow_next_kernel();
  const u32 listed = lists.count_of(blockIdx.x);
  const Gate gate = lists.gate_of(blockIdx.x);
  // Asks L2 for the list of the row that will take this block's place.
  const u32 later = min(blockIdx.x + params.resident_blocks, gridDim.x - 1);
  const u32 pairs = min(lists.count_of(later), lists.capacity()) / 2;
  if (threadIdx.x == 0 && later < gridDim.x - 1 && pairs)
    memory::prefetch_bulk(params.picking.scores + later * params.picking.stride, pairs * 2 * sizeof(Candidate));
  const u32 count = warp::uniform(min(listed, lists.capacity() + 1));
  u32 size = 0;
  if (count <= lists.capacity())
    size = order_list(row_scores(params.picking), count, length, storage.list, storage.one_pass.warp_picks);
  if (UNLIKELY(size < lists.k)) {
    if (threadIdx.x == 0) lists.failed[1 + atomicAdd(lists.failed, 1)] = blockIdx.x;
    return;
  }
  storage.prepare(params.picking);

  const Team team = {0, 1, warp_index(), 0};
  const HeldList list({storage.list, size});
  Run scores;
  list.load(scores);
  if (select_by_histogram(storage.one_pass, storage.staged(), team, list, scores, BinEdges(gate.bound, gate.high),
                          row_picks(params.picking)))
    return;
  const ScoreBins bins(gate.bound, gate.high);
  finish(params.picking, storage, team, list, bins, find_crossing(storage.cutoff, team, list, bins, lists.k));
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    finish_rows(const __grid_constant__ FinishParams params) {
  extern __shared__ __align__(128) u8 memory[];
  static_assert(sizeof(Storage) <= STORAGE_BYTES, "the launcher allots less than Storage");
  static_assert(LIST_ENTRIES == HeldList::MAX_SIZE, "the launcher allots another list");
  Storage& storage = *static_cast<Storage*>(__cvta_shared_to_generic(warp::uniform(shared_address(memory))));
  const Extent extent = extent_ahead(params.picking, storage);
  if (params.lists.is_long(warp::uniform(extent.length))) return select_from_list(params, storage, extent.length);
  const u32 progress = select_as_planned(params.picking, storage, extent);
  if (UNLIKELY(progress != DONE)) select_in_rounds(params.picking, storage, extent, progress);
}
